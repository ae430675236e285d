/** What the loader and a saved page both need before the viewer is there. */

import type * as viewer from "./viewer";

export type Bundle = typeof viewer;

/** Run the viewer's code, which came as a message. */
export async function importBundle(code: Uint8Array<ArrayBuffer>): Promise<Bundle> {
  const url = URL.createObjectURL(new Blob([code], { type: "text/javascript" }));
  try {
    return (await import(url)) as Bundle;
  } finally {
    URL.revokeObjectURL(url);
  }
}

export async function gunzip(packed: Uint8Array<ArrayBuffer>): Promise<Uint8Array<ArrayBuffer>> {
  const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}
