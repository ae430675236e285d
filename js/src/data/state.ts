/** What one view shows, and what the user has chosen in it. */

import { Emitter } from "./emitter";
import type { Span } from "./protocol";
import type { Store } from "./store";
import type { Timeline } from "./timeline";

/** Events that stand out, in the order of their indices. `source` is the search, a finding or a row. */
interface Highlight {
  source: string;
  /** The row that is marked, if that is not the source. */
  row?: string;
  events: Uint32Array;
}

const NARROWEST_NS = 20;

export class State extends Emitter<"timeline" | "range" | "selection" | "dragging" | "pick" | "highlight"> {
  timeline?: Timeline;
  selection: Span | null = null;
  /** A selection that is still being made. */
  dragging: Span | null = null;
  picked = -1;
  /** Pairs of a launch and its GPU work, for the picked event. */
  arrows: [number, number][] = [];
  highlight: Highlight | null = null;
  private asked: Span = [-Infinity, Infinity];

  constructor(store: Store, signal: AbortSignal) {
    super();
    this.timeline = store.timeline;
    const replace = () => {
      [this.timeline, this.picked, this.arrows, this.highlight] = [store.timeline, -1, [], null];
      this.emit("timeline");
    };
    store.on(["timeline"], replace, signal);
  }

  /** The timeline, unless it is only a sketch, whose events are not real ones. */
  get detail(): Timeline | undefined {
    return this.timeline?.header.sketch ? undefined : this.timeline;
  }

  get extent(): Span {
    return this.timeline?.header.extent ?? this.asked;
  }

  /** What is in view: as near to what was asked for as the trace allows. */
  get range(): Span {
    const [[first, last], [start, end]] = [this.extent, this.asked];
    const width = Math.min(Math.max(end - start, NARROWEST_NS), last - first);
    const left = Math.max(Math.min(start, last - width), first);
    return [left, left + width];
  }

  setRange(range: Span): void {
    this.asked = range;
    this.emit("range");
  }

  /** A factor below 1 zooms in. The time `around` keeps its place. */
  zoom(factor: number, around = (this.range[0] + this.range[1]) / 2): void {
    const [start, end] = this.range;
    const scale = Math.max(factor, NARROWEST_NS / (end - start));
    this.setRange([around - (around - start) * scale, around + (end - around) * scale]);
  }

  pan(screens: number): void {
    const [start, end] = this.range;
    this.setRange([start + (end - start) * screens, end + (end - start) * screens]);
  }

  /** Zoom to a stretch of time, with some room on both sides. */
  frame([start, end]: Span, room = 0.1): void {
    const margin = Math.max((end - start) * room, NARROWEST_NS / 2);
    this.setRange([start - margin, end + margin]);
  }

  select(selection: Span | null): void {
    [this.selection, this.dragging] = [selection, null];
    this.emit("selection");
  }

  drag(span: Span): void {
    this.dragging = span;
    this.emit("dragging");
  }

  pick(event: number): void {
    this.picked = event;
    this.arrows = [];
    if (event >= 0 && this.detail) {
      const launch = this.detail.launch(event);
      this.arrows = launch >= 0 ? [[launch, event]] : this.detail.launched(event).map((to) => [event, to]);
    }
    this.emit("pick");
  }

  /** Pick an event, and move or zoom as far as it takes to see it. */
  reveal(event: number): void {
    const [start, end] = [this.detail!.start[event], this.detail!.end(event)];
    const [left, right] = this.range;
    const width = Math.min(Math.max(right - left, (end - start) * 1.2), Math.max(end - start, 1) * 100);
    const middle = (start + end) / 2;
    if (start < left || end > right || width < right - left) {
      this.setRange([middle - width / 2, middle + width / 2]);
    }
    this.pick(event);
  }

  setHighlight(highlight: Highlight | null): void {
    this.highlight = highlight;
    this.emit("highlight");
  }
}
