/**
 * The widget that anywidget sends with every timeline. It is tiny, so that it is listening in time for
 * the kernel's first messages. The viewer's code comes once, as a message, and is shared by the page.
 */

import type { AnyModel, AnyWidget } from "@anywidget/types";
import { decode, importBundle, type Bundle } from "./bundle";
import type { Message } from "../data/protocol";
import type { Store } from "../data/store";
import type { Traits } from "./traits";

// Moving a cell closes its view and opens another.
const GRACE_MS = 1500;
const PATIENCE_MS = 300;

interface Part {
  type: string;
  text: string;
  number: number;
  of: number;
}

/** The viewer's code, which any widget on the page may provide. */
interface Shared {
  bundle: Promise<Bundle>;
  provide: (code: Message["data"]) => void;
}

const page = globalThis as { gpuprofLibraries?: Map<number, Shared> };
const bundles = (page.gpuprofLibraries ??= new Map<number, Shared>());

/** The messages of one widget, and the trace that they build up while any view is open. */
class Connection {
  private store?: Promise<Store>;
  private arrival?: Promise<Store>;
  private receiveStore?: (store: Promise<Store>) => void;
  private views = 0;
  private timer?: number;

  constructor(private readonly model: AnyModel<Traits>) {}

  receive(message: Message): void {
    if (message.type === "bundle") {
      void this.bundle(message.data);
      return;
    }
    // A trace whose beginning was missed is of no use, and is asked for again.
    if (message.type === "begin") {
      this.store ??= this.bundle().then((bundle) => new bundle.Store());
      this.receiveStore?.(this.store);
    }
    // If the code cannot run, the view reports that, once.
    void this.store?.catch(() => undefined).then((store) => store?.receive(message));
  }

  /** The code is asked for only once the kernel is known to answer. So one request serves all. */
  bundle(code?: Message["data"]): Promise<Bundle> {
    const id = this.model.get("_bundle_id");
    if (!bundles.has(id)) {
      if (!code) this.model.send({ type: "bundle" });
      let provide!: Shared["provide"];
      const bundle = new Promise<Message["data"]>((resolve) => (provide = resolve)).then(importBundle);
      bundles.set(id, { bundle, provide });
    }
    if (code) bundles.get(id)!.provide(code);
    return bundles.get(id)!.bundle;
  }

  /** After the page was loaded again, nothing is on its way, and the kernel has to be asked. */
  open(): Promise<Store> {
    this.views++;
    clearTimeout(this.timer);
    if (this.store) return this.store;
    this.timer = setTimeout(() => this.store ?? this.model.send({ type: "trace" }), PATIENCE_MS);
    return (this.arrival ??= new Promise((resolve) => (this.receiveStore = resolve)));
  }

  close(): void {
    if (--this.views > 0) return;
    clearTimeout(this.timer);
    this.timer = setTimeout(() => {
      this.store = this.arrival = this.receiveStore = undefined;
      this.model.send({ type: "closed" });
    }, GRACE_MS);
  }
}

/** Without a kernel this never ends, and the static report stays. */
async function show(connection: Connection, model: AnyModel<Traits>, host: HTMLElement, signal: AbortSignal) {
  const store = await connection.open();
  const bundle = await connection.bundle();
  if (signal.aborted) return;
  const requestExport = () => model.send({ type: "export" });
  const state = bundle.mount(host, store, {
    staticClass: model.get("_report_class"),
    requestExport,
    signal,
  });
  bundle.syncTraits(state, model, signal);
}

const widget: AnyWidget<Traits> = () => {
  let connection: Connection;
  return {
    initialize({ model }) {
      connection = new Connection(model);
      let inOrder = Promise.resolve();
      let parts: string[] = [];
      model.on("msg:custom", ({ type, text, number, of }: Part) => {
        // A page that opens late has missed the start of a message, which then never completes.
        if (number !== parts.length) parts = [];
        if (number !== parts.length || parts.push(text) < of) return;
        const data = decode(parts.splice(0));
        inOrder = inOrder.then(async () => connection.receive({ type, data: await data }));
      });
    },
    render({ model, el }) {
      let closing: AbortController | undefined = new AbortController();
      void show(connection, model, el, closing.signal);
      return () => {
        closing?.abort();
        // Some versions of anywidget keep this function, and the signal's listeners lead to the events.
        closing = undefined;
        connection.close();
      };
    },
  };
};
export default widget;
