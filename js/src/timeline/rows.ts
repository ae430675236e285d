/** Which rows the timeline has, given what is folded, and the gutter that labels them. */

import { make } from "../host/dom";
import type { Band, Group, Timeline, Track } from "../data/timeline";

export interface Row {
  top: number;
  height: number;
  label: string;
  indent: number;
  /** What a click on the label folds or unfolds. */
  folds?: Foldable;
  /** Of a heading, unless it is a process's. */
  group?: Group;
  track?: Track;
}

/** A process goes by its label. */
type Foldable = string | Group | Band;

const HEADING = 22;
const ROOMY = 20;
const TIGHT = 15;
const ROOMY_UP_TO = 16;
const DEEPEST_UNFOLDED = 6;
const MOST_THREADS_UNFOLDED = 3;

export class Rows {
  all: Row[] = [];
  height = 0;
  private readonly folded = new Set<Foldable>();
  private readonly rowOfTrack = new Map<Track, Row>();

  constructor(private readonly timeline: Timeline) {
    const threads = timeline.groups.filter((group) => !group.isGpu);
    const crowded = threads.length > MOST_THREADS_UNFOLDED;
    const manyProcesses = new Set(timeline.groups.map((group) => group.process)).size > 1;
    for (const thread of threads) {
      const launches = thread.bands.some((band) => band.sort === "CUDA calls");
      if (crowded && (manyProcesses || !launches)) this.folded.add(thread);
    }
    for (const band of timeline.groups.flatMap((group) => group.bands)) {
      if (!band.isWork && band.tracks.length > DEEPEST_UNFOLDED) this.folded.add(band);
    }
    this.arrange();
  }

  at(y: number): Row | undefined {
    return this.all.find((row) => row.top <= y && y < row.top + row.height);
  }

  /** An event's row or, if that is folded away, the row that stands for it. */
  of(event: number): Row {
    return this.rowOfTrack.get(this.timeline.trackOf(event))!;
  }

  toggle(foldable: Foldable): void {
    if (!this.folded.delete(foldable)) this.folded.add(foldable);
    this.arrange();
  }

  /** Returns whether anything had to be unfolded. */
  unfoldTo(event: number): boolean {
    const track = this.timeline.trackOf(event);
    if (this.rowOfTrack.get(track)?.track === track) return false;
    for (const around of [track.band.group.process, track.band.group, track.band]) this.folded.delete(around);
    this.arrange();
    return true;
  }

  labels(onToggle: (index: number) => void): HTMLElement[] {
    return this.all.flatMap((row, index) => {
      if (!row.label) return [];
      const classes = row.track ? "label" : row.group ? "label heading" : "label heading process";
      const label = make(row.folds ? "button" : "div", classes, row.label);
      label.title = [row.label, row.group?.description].filter(Boolean).join("\n");
      label.style.cssText = `top:${row.top}px;line-height:${row.height}px;--indent:${row.indent}`;
      if (row.folds) {
        label.setAttribute("aria-expanded", String(!this.folded.has(row.folds)));
        label.onclick = () => onToggle(index);
      }
      return [label];
    });
  }

  private arrange(): void {
    const rows: Row[] = [];
    const add = (row: Omit<Row, "top" | "height">) => rows.push({ ...row, top: 0, height: HEADING });
    let process = "";
    for (const group of this.timeline.groups) {
      if (group.process !== process) add({ label: (process = group.process), indent: 0, folds: process });
      const indent = process ? 1 : 0;
      if (!this.folded.has(process)) add({ label: group.label, indent, folds: group, group });
      const open = !this.folded.has(process) && !this.folded.has(group);
      for (const band of group.bands) {
        band.tracks.forEach((track, depth) => {
          const hidden = this.folded.has(band) ? band.tracks.length - 1 : 0;
          if (open && depth === 0) {
            const label = hidden ? `${band.label} (+${hidden})` : band.label;
            add({ label, indent: indent + 1, folds: band.tracks.length > 1 ? band : undefined, track });
          } else if (open && !hidden) add({ label: "", indent, track });
          this.rowOfTrack.set(track, rows.at(-1)!);
        });
      }
    }
    this.height = 0;
    const workRows = rows.filter((row) => row.track?.band.isWork).length;
    for (const row of rows) {
      // The GPU's own work is the last to be squeezed.
      if (row.track)
        row.height = (row.track.band.isWork ? 2 * workRows : rows.length) > ROOMY_UP_TO ? TIGHT : ROOMY;
      row.top = this.height;
      this.height += row.height;
    }
    this.all = rows;
  }
}
