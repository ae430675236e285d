import { expect, test } from "vitest";
import { formatTime, formatValue } from "../src/data/format";
import { ticksFor } from "../src/timeline/ticks";
// tests/view/test_charges.py holds Python to the same cases.
import cases from "./formats.json";

test.each(Object.entries(cases))("%s is written as Python writes it", (unit, pairs) => {
  expect(pairs.map(([value]) => [value, formatValue(value, unit)])).toEqual(pairs);
});

test("a time has the decimals that tell ticks apart", () => {
  expect(formatTime(1_250_000, 10_000)).toBe("1.25 ms");
  expect(formatTime(0, 500_000, 2_000_000)).toBe("0.0 ms");
});

test("far into a trace, ticks count from a round time", () => {
  const { base, labels } = ticksFor([60e9, 60e9 + 4000], 150, 0);
  expect([base, labels]).toEqual(["60 s +", ["0 µs", "2 µs", "4 µs"]]);
});
