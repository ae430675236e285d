/** Which rows of a table an event is charged to. It follows gpuprof_ext/analysis, under the same keys. */

import { Kind, type Key } from "./protocol";
import { runningAt } from "./spans";
import type { Timeline, Track } from "./timeline";

export interface Charges {
  /** The tracks whose events can be charged. */
  tracks: Track[];
  /** A small number that is the same for events which are charged alike; -1 for no charge. */
  classify(event: number): number;
  /** Its rows, from the outermost to its own. */
  keys(event: number): Key[];
}

export function chargesFor(table: string, timeline: Timeline): Charges | undefined {
  const work = timeline.tracks.filter(({ band }) => band.isWork);
  const ofKind = (kind: number, column: "name" | "detail") => (event: number) =>
    timeline.kind(event) === kind ? timeline.get(column, event) : -1;
  switch (table) {
    case "kernels":
      return {
        tracks: work,
        classify: ofKind(Kind.kernel, "name"),
        keys: (event) => [timeline.get("name", event)],
      };
    case "copies":
      return {
        tracks: work,
        classify: ofKind(Kind.copy, "detail"),
        keys: (event) => [timeline.route(event).join(" ")],
      };
    case "lines":
      return {
        tracks: timeline.tracks.filter(({ band }) => band.isWork || band.sort === "CUDA calls"),
        classify: (event) =>
          timeline.kind(event) <= Kind.memset || timeline.blocks(event) ? timeline.get("stack", event) : -1,
        keys: (event) => {
          const frames = timeline.stack(event).filter((frame) => frame.role === "user");
          return frames.length > 0 ? frames.map(({ file, line }) => `${file}:${line}`) : [""];
        },
      };
    case "ranges":
      return scopeCharges(timeline, work, "ranges", (scope) => timeline.name(scope));
    case "operators":
      return scopeCharges(timeline, work, "operators", (scope) => {
        const shapes = timeline.header.args[timeline.get("args", scope)]["Input Dims"];
        return `${timeline.name(scope)} ${shapes === undefined ? "" : JSON.stringify(shapes)}`;
      });
  }
}

/** Work belongs to the scopes that were open when it was launched. */
function scopeCharges(
  timeline: Timeline,
  work: Track[],
  sort: string,
  keyOf: (scope: number) => Key,
): Charges {
  const bands = timeline.groups.flatMap((group) => group.bands).filter((band) => band.sort === sort);
  const tracksOfLane = new Map(bands.map((band) => [band.lane, band.tracks]));
  const around = (event: number): number[] => {
    const launch = timeline.launch(event);
    const scopes: number[] = [];
    if (launch < 0) return scopes;
    // What autograd launches is also within the ranges around backward().
    const caller = sort === "ranges" ? timeline.get("caller", event) - 1 : -1;
    for (const lane of [caller, timeline.trackOf(launch).band.lane]) {
      for (const track of tracksOfLane.get(lane) ?? []) {
        const scope = runningAt(track, timeline.start[launch]);
        if (scope >= 0) scopes.push(scope);
      }
    }
    return scopes;
  };
  const classes = new Map<string, number>();
  return {
    tracks: work,
    classify(event) {
      let path = "";
      for (const scope of around(event))
        path += `${timeline.get("name", scope)}.${timeline.get("args", scope)} `;
      if (!classes.has(path)) classes.set(path, classes.size);
      return classes.get(path)!;
    },
    keys: (event) => around(event).map(keyOf),
  };
}

/** All that is charged to a row. */
export function eventsOf(key: Key, charges: Charges, timeline: Timeline): Uint32Array {
  const belongs: (boolean | undefined)[] = [];
  return timeline.filter(charges.tracks, (event) => {
    const kind = charges.classify(event);
    return kind >= 0 && (belongs[kind] ??= charges.keys(event).includes(key));
  });
}
