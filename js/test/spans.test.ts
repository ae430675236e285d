import { expect, test } from "vitest";
import { covered, firstAtLeast, firstAtLeastNear, nearest, union, type Spans } from "../src/data/spans";

function spans(...pairs: [start: number, end: number][]): Spans {
  const ran = new Float64Array(pairs.length + 1);
  pairs.forEach(([start, end], at) => (ran[at + 1] = ran[at] + end - start));
  return { start: Float64Array.from(pairs, ([start]) => start), ran, from: 0, to: pairs.length };
}

test("a search from any guess finds what a plain search finds", () => {
  const sorted = Float64Array.from({ length: 40 }, (_, at) => Math.floor(at / 3) * 2);
  for (let value = -1; value < 30; value++) {
    for (let guess = -2; guess < 43; guess++) {
      expect(firstAtLeastNear(sorted, value, 2, 38, guess)).toBe(firstAtLeast(sorted, value, 2, 38));
    }
  }
});

test("overlapping work is covered once, and clipped", () => {
  const all = union([spans([0, 10], [20, 30]), spans([5, 22]), spans([40, 50])]);
  expect([covered(all, [0, 50]), covered(all, [25, 45]), covered(all, [31, 39])]).toEqual([40, 10, 0]);
});

test("the nearest is found only within reach", () => {
  const two = spans([0, 10], [20, 30]);
  expect([5, 12, 15, 18].map((time) => nearest(two, time, 3))).toEqual([0, 0, -1, 1]);
});
