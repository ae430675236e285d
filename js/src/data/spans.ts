/** Arithmetic on sorted intervals that do not overlap. */

import type { Span } from "./protocol";

/** The entries from `from` up to `to`. `ran[i]` is the sum of all durations before entry i. */
export interface Spans {
  start: Float64Array;
  ran: Float64Array;
  from: number;
  to: number;
}

export function endOf({ start, ran }: Pick<Spans, "start" | "ran">, index: number): number {
  return start[index] + (ran[index + 1] - ran[index]);
}

/** The first index from `from` up to `to` whose value is at least `value`, or else `to`. */
export function firstAtLeast(sorted: ArrayLike<number>, value: number, from = 0, to = sorted.length): number {
  while (from < to) {
    const middle = (from + to) >>> 1;
    if (sorted[middle] < value) from = middle + 1;
    else to = middle;
  }
  return from;
}

/** The same, in growing strides from a guess, which stays within the processor's cache. */
export function firstAtLeastNear(
  sorted: Float64Array,
  value: number,
  from: number,
  to: number,
  guess: number,
): number {
  let low = Math.min(Math.max(guess, from), to);
  let high = low;
  for (let stride = 1; high < to && sorted[high] < value; stride *= 2) {
    low = high + 1;
    high = Math.min(high + stride, to);
  }
  for (let stride = 1; low > from && sorted[low - 1] >= value; stride *= 2) {
    high = low - 1;
    low = Math.max(low - 1 - stride, from);
  }
  return firstAtLeast(sorted, value, low, high);
}

/** The indices of those that overlap a stretch of time, as a first one and one past the last. */
export function overlapping(spans: Spans, [start, end]: Span): [number, number] {
  const begun = firstAtLeast(spans.start, start, spans.from, spans.to);
  const first = begun > spans.from && endOf(spans, begun - 1) > start ? begun - 1 : begun;
  return [first, firstAtLeast(spans.start, end, begun, spans.to)];
}

/** The nearest one that is at most `reach` away from this time, or -1. */
export function nearest(spans: Spans, time: number, reach: number): number {
  const next = firstAtLeast(spans.start, time, spans.from, spans.to);
  const ahead = next < spans.to ? spans.start[next] - time : Infinity;
  const behind = next > spans.from ? time - endOf(spans, next - 1) : Infinity;
  if (Math.min(ahead, behind) > reach) return -1;
  return behind < ahead ? next - 1 : next;
}

/** How much of a stretch of time they cover. */
export function covered(spans: Spans, span: Span): number {
  return coveredBy(spans, ...overlapping(spans, span), ...span);
}

/** The same, where the overlapping ones are known. */
export function coveredBy(spans: Spans, first: number, stop: number, start: number, end: number): number {
  if (first >= stop) return 0;
  const outside = Math.max(start - spans.start[first], 0) + Math.max(endOf(spans, stop - 1) - end, 0);
  return spans.ran[stop] - spans.ran[first] - outside;
}

export function union(all: Spans[]): Spans {
  if (all.length === 0) return { start: new Float64Array(0), ran: new Float64Array(1), from: 0, to: 0 };
  if (all.length === 1) return all[0];
  const half = all.length >> 1;
  return unionOfTwo(union(all.slice(0, half)), union(all.slice(half)));
}

function unionOfTwo(a: Spans, b: Spans): Spans {
  const most = a.to - a.from + (b.to - b.from);
  const start = new Float64Array(most);
  const ran = new Float64Array(most + 1);
  let count = 0;
  let reached = -Infinity;
  for (let i = a.from, j = b.from; i < a.to || j < b.to;) {
    const fromA = j === b.to || (i < a.to && a.start[i] <= b.start[j]);
    const begins = fromA ? a.start[i] : b.start[j];
    const ends = fromA ? endOf(a, i++) : endOf(b, j++);
    if (begins > reached) start[count++] = begins;
    reached = Math.max(reached, ends);
    ran[count] = ran[count - 1] + (reached - start[count - 1]);
  }
  return { start: start.slice(0, count), ran: ran.slice(0, count + 1), from: 0, to: count };
}
