/** The controls above the timeline, and the line of news under it. */

import { button, fill, make } from "../host/dom";
import { formatDuration, formatShare } from "../data/format";
import { attachKeys } from "../timeline/keys";
import { attachMouse } from "../timeline/mouse";
import { Search } from "./search";
import type { Plot } from "../timeline/plot";
import type { State } from "../data/state";
import type { Store } from "../data/store";
import { downloadPicture, downloadTrace, exported, openInPerfetto } from "../host/downloads";
import type { Theme } from "../host/theme";
import { selectionVerdict } from "./verdict";

interface Parts {
  root: HTMLElement;
  signal: AbortSignal;
  store: Store;
  state: State;
  plot: Plot;
  theme: () => Theme;
  requestExport?: () => void;
}

export function toolbar(parts: Parts): HTMLElement {
  const { state, plot } = parts;
  const search = new Search(state, parts.store);
  const select = button("Select", "Drag to select a time range, as Shift+drag does", () =>
    setSelecting(!selecting()),
  );
  const selecting = () => select.ariaPressed === "true";
  const setSelecting = (on: boolean) => {
    select.ariaPressed = String(on);
    plot.element.classList.toggle("gp-selecting", on);
  };
  setSelecting(false);
  state.on(["selection"], () => setSelecting(false));
  attachKeys(parts, search, attachMouse(plot, state, selecting));
  const moves = [
    pathButton(state),
    select,
    button("+", "Zoom in (W)", () => state.zoom(0.5)),
    button("−", "Zoom out (S)", () => state.zoom(2)),
    button("Reset", "Show the whole trace (R)", () => state.setRange(state.extent)),
  ];
  // The wheel should go on working after a click on one of these.
  for (const move of moves) move.addEventListener("click", () => plot.element.focus({ preventScroll: true }));
  const news = make("div", "news");
  const bar = make(
    "div",
    "bar toolbar",
    search.element,
    make("span", "grow"),
    make("div", "buttons", ...moves),
  );
  bar.append(make("div", "buttons", ...downloadButtons(parts, news)));
  return make("div", "", bar, news);
}

function pathButton(state: State): HTMLElement {
  const source = "critical path";
  const toggle = button("Critical path", "Highlight the chain of work that sets the time", () => {
    const { detail, highlight } = state;
    if (highlight?.source === source) state.setHighlight(null);
    else if (detail) state.setHighlight({ source, events: detail.filter((event) => detail.isOnPath(event)) });
  });
  const show = () => (toggle.ariaPressed = String(state.highlight?.source === source));
  state.on(["highlight", "timeline"], show);
  show();
  return toggle;
}

function downloadButtons({ store, plot, theme, requestExport }: Parts, news: HTMLElement): HTMLElement[] {
  const task = (text: string, title: string, waiting: string, run: () => Promise<void>) => {
    const control = button(text, title, () => {
      // A button that is really disabled would lose the focus.
      if (control.ariaDisabled) return;
      [control.ariaDisabled, news.textContent] = ["true", waiting];
      void run()
        .then(
          () => (news.textContent = ""),
          (error: Error) => (news.textContent = error.message),
        )
        .finally(() => (control.ariaDisabled = null));
    });
    return control;
  };
  const picture = task("PNG", "Download the timeline as a picture", "", () =>
    downloadPicture(plot, store, theme()),
  );
  if (!requestExport) return [picture];
  const trace = () => exported(store, requestExport);
  const waiting = "Waiting for the export. A kernel that is busy sends it when its cell has ended.";
  return [
    picture,
    task(".json.gz", "Download the trace", waiting, () =>
      trace().then((bytes) => downloadTrace(bytes, store)),
    ),
    task("Open in Perfetto", "Hand the trace to ui.perfetto.dev in a new tab", waiting, () =>
      openInPerfetto(trace, store),
    ),
  ];
}

/** Progress while the detail loads; then the selection's verdict or, without one, a hint. */
export function statusLine({ store, state, signal }: Parts): HTMLElement {
  const line = Object.assign(make("div", "bar status"), { role: "status" });
  const show = () => {
    const { detail, selection, dragging } = state;
    if (!detail) {
      const progress = make("progress");
      if (store.progress) progress.value = store.progress;
      const share = store.progress ? ` ${formatShare(store.progress)}` : "";
      fill(line, progress, make("span", "muted", `This is an overview. Loading the detail…${share}`));
    } else if (dragging) {
      fill(line, make("b", "", formatDuration(dragging[1] - dragging[0])));
    } else if (selection) {
      fill(
        line,
        make("b", "", selectionVerdict(detail, selection)),
        button("Zoom", "Zoom to the selection (F)", () => state.frame(selection)),
        button("Clear", "Back to the whole trace's tables (Esc)", () => state.select(null)),
      );
    } else {
      const idle = make(
        "span",
        "muted when-idle",
        "Click the timeline, then zoom with the wheel or the keys.",
      );
      const hint =
        "Wheel or W/S: zoom · Drag or A/D: pan · Shift+drag: select · F: fit · R: reset · Esc: leave";
      fill(line, idle, make("span", "muted when-focused", hint));
    }
  };
  store.on(["progress"], show, signal);
  state.on(["timeline", "selection", "dragging"], show);
  show();
  return line;
}
