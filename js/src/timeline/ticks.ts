import { formatTime } from "../data/format";
import type { Span } from "../data/protocol";

interface Ticks {
  times: number[];
  labels: string[];
  /** What the labels count from, such as "60 s +"; empty if they count from zero. */
  base: string;
}

const PIXELS_APART = 72;

export function roundStep(atLeast: number): number {
  const power = 10 ** Math.floor(Math.log10(Math.max(atLeast, 1)));
  return power * [1, 2, 5, 10].find((factor) => power * factor >= atLeast)!;
}

/** Ticks for what is in view, and for so many screens on each side of it. */
export function ticksFor([start, end]: Span, pixels: number, screens: number): Ticks {
  const width = end - start;
  const step = roundStep((width * PIXELS_APART) / pixels);
  // Far into a trace, whole times would differ only in their last digits.
  const unit = 1000 ** Math.ceil(Math.log10(width) / 3);
  const base = start / step >= 10_000 ? Math.floor(start / unit) * unit : 0;
  const times = [];
  const last = end + screens * width;
  for (let time = Math.ceil((start - screens * width) / step) * step; time <= last; time += step) {
    times.push(time + 0); // turns -0 into 0
  }
  const largest = Math.max(Math.abs(start - base), Math.abs(end - base));
  return {
    times,
    labels: times.map((time) => formatTime(time - base, step, largest)),
    base: base ? `${formatTime(base, unit).replace(/\.0+ /, " ")} +` : "",
  };
}
