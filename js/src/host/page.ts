/** Starts the viewer in a saved page, where the messages lie in <script> elements. */

import { decode, importBundle } from "./bundle";
import type { Message } from "../data/protocol";

async function read(element: HTMLElement): Promise<Message> {
  element.remove();
  return { type: element.dataset.message!, data: await decode([element.textContent]) };
}

const [bundle, ...elements] = document.querySelectorAll<HTMLElement>("script[data-message]");
const exported = elements.at(-1)?.dataset.message === "export" ? elements.pop() : undefined;
const viewer = await importBundle((await read(bundle)).data);
const store = new viewer.Store();
viewer.mount(document.querySelector("main")!, store, {
  staticClass: "gpuprof-static",
  requestExport: exported && (() => void read(exported).then((message) => store.receive(message))),
  signal: new AbortController().signal,
});
for (const element of elements) store.receive(await read(element));
