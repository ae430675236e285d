/** Which rows an event is charged to. gpuprof_ext/analysis/attribution decides that, and names the parts. */

import type { Sum } from "./protocol";
import type { Timeline } from "./timeline";

/** Visits each share of a sum. The class is the table's own, into which `classesOf` leads. */
export function eachShare(
  table: string,
  sum: Sum,
  timeline: Timeline,
  visit: (charged: number, row: number, part: number, parts: number) => void,
): void {
  const [first, stop, rows, part, parts] = ["first", "stop", "rows", "part", "parts"].map(
    (name) => timeline.arrays[`${table} ${sum.shares} ${name}`]!,
  );
  const activities = timeline.arrays[`${table} activities`]!;
  rows.forEach((row, share) => {
    for (let at = first[share]; at < stop[share]; at++)
      if (activities[at] & sum.of) visit(at, row, part[share], parts[share]);
  });
}

/** For each class of the timeline's events, its class in a table; -1 for none. */
export function classesOf(table: string, timeline: Timeline) {
  return timeline.arrays[`${table} classes`]!;
}

/** All that is charged to a row. */
export function eventsOf(table: string, key: number, timeline: Timeline): Uint32Array {
  const belongs = new Set<number>();
  for (const sum of Object.values(timeline.header.sums[table])) {
    eachShare(table, sum, timeline, (charged, row) => row === key && belongs.add(charged));
  }
  const chosen = Array.from(classesOf(table, timeline), (charged) => belongs.has(charged));
  return timeline.filter((event) => chosen[timeline.get("class", event)]);
}
