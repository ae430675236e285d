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

/** Messages travel as gzip in base64, perhaps in several parts. */
export async function decode(parts: string[]): Promise<Uint8Array<ArrayBuffer>> {
  const packed = parts.map((part) => {
    const text = atob(part);
    const bytes = new Uint8Array(text.length);
    for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
    return bytes;
  });
  const stream = new Blob(packed).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}
