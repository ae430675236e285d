/** The keys. They work wherever in the viewer the focus is, so that "dd" never deletes its cell. */

import type { Search } from "../panels/search";
import type { Plot } from "./plot";
import type { State } from "../data/state";

interface Parts {
  root: HTMLElement;
  plot: Plot;
  state: State;
  signal: AbortSignal;
}

const SUPPRESS = "data-lm-suppress-shortcuts";
const KEY_ZOOM = 0.8;
const KEY_PAN = 0.12;

export function attachKeys(
  { root, plot, state, signal }: Parts,
  search: Search,
  timeUnderPointer: () => number | undefined,
): void {
  const keys: Partial<Record<string, () => void>> = {
    w: () => state.zoom(KEY_ZOOM, timeUnderPointer()),
    s: () => state.zoom(1 / KEY_ZOOM, timeUnderPointer()),
    a: () => state.pan(-KEY_PAN),
    d: () => state.pan(KEY_PAN),
    arrowleft: () => stepAlongRow(state, -1),
    arrowright: () => stepAlongRow(state, 1),
    arrowup: () => plot.scrollBy(-45),
    arrowdown: () => plot.scrollBy(45),
    r: () => state.setRange(state.extent),
    f: () => frameChoice(state),
    n: () => search.step(1),
    p: () => search.step(-1),
    "/": () => search.input.focus(),
    escape: () => clearChoice(state) || leave(root),
  };

  /** Saving the notebook and running the cell stay the host's. */
  const isOurs = ({ ctrlKey, metaKey, altKey, shiftKey, key, target }: KeyboardEvent) =>
    !(ctrlKey || metaKey || altKey || (shiftKey && key === "Enter" && target !== search.input));

  // Jupyter sees a key before the viewer does, and looks for this attribute on and around the focused element.
  let marked: Element | undefined;
  const mark = (event: KeyboardEvent) => {
    marked?.removeAttribute(SUPPRESS);
    marked = event.target instanceof Element && root.contains(event.target) ? event.target : undefined;
    marked?.toggleAttribute(SUPPRESS, isOurs(event));
  };
  addEventListener("keydown", mark, { capture: true, signal });
  root.addEventListener("keydown", (event) => {
    if (!isOurs(event)) return;
    event.stopPropagation();
    const scrollsPage = event.key.startsWith("Arrow") && !plot.element.contains(event.target as Node);
    const action = scrollsPage || event.target === search.input ? undefined : keys[event.key.toLowerCase()];
    if (action) event.preventDefault();
    action?.();
  });

  // A control that is redrawn by its own click takes the focus away with it.
  root.tabIndex = -1;
  root.addEventListener("click", () => root.matches(":focus-within") || root.focus({ preventScroll: true }));
}

/** On the page's body, the focus would leave a notebook's keys dead. */
function leave(root: HTMLElement): void {
  (root.querySelector<HTMLElement>(":focus") ?? root).blur();
  const cell =
    root.closest<HTMLElement>(".jp-Cell") ?? root.parentElement?.closest<HTMLElement>("[tabindex]");
  cell?.focus({ preventScroll: true });
}

/** Pick the picked event's neighbour or, if none is picked, pan. */
function stepAlongRow(state: State, direction: 1 | -1): void {
  if (state.picked < 0) return state.pan(direction * KEY_PAN);
  const [{ from, to }, next] = [state.detail!.trackOf(state.picked), state.picked + direction];
  if (next >= from && next < to) state.reveal(next);
}

function frameChoice(state: State): void {
  const { picked, detail, selection } = state;
  if (picked >= 0) state.frame([detail!.start[picked], detail!.end(picked)], 0.5);
  else if (selection) state.frame(selection);
}

/** Undo one choice. Returns whether there was any. */
function clearChoice(state: State): boolean {
  if (state.picked >= 0) state.pick(-1);
  else if (state.selection) state.select(null);
  else if (state.highlight) state.setHighlight(null);
  else return false;
  return true;
}
