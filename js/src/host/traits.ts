/** Keeps the view and the widget's traits the same. */

import type { AnyModel } from "@anywidget/types";
import type { Span } from "../data/protocol";
import type { State } from "../data/state";

export interface Traits {
  visible_range: Span;
  selection: Span | null;
  _bundle_id: number;
  _report_class: string;
}

const SETTLE_MS = 120;

const whole = ([start, end]: Span): Span => [Math.floor(start), Math.ceil(end)];

export function syncTraits(state: State, model: AnyModel<Traits>, signal: AbortSignal): void {
  let writing = false;
  let timer: number | undefined;
  const write = () => {
    if (signal.aborted) return;
    writing = true;
    model.set("visible_range", whole(state.range));
    model.set("selection", state.selection && whole(state.selection));
    model.save_changes();
    writing = false;
  };
  const writeSoon = () => {
    clearTimeout(timer);
    timer = setTimeout(write, SETTLE_MS);
  };
  const readers = {
    visible_range: () => writing || state.setRange(model.get("visible_range")),
    selection: () => writing || state.select(model.get("selection")),
  };
  for (const [trait, read] of Object.entries(readers)) {
    read();
    model.on(`change:${trait}`, read);
    signal.addEventListener("abort", () => model.off(`change:${trait}`, read));
  }
  state.on(["range", "selection"], writeSoon);
}
