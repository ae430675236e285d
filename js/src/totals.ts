/** The verdict and the tables for a selection, so that they need no kernel. Times are clipped to it. */

import { chargesFor, type Charges } from "./charges";
import { counted, formatBytes, formatDuration, formatShare } from "./format";
import { Kind, type Key, type Span, type Table, type TableRow, type Value } from "./protocol";
import { covered, overlapping } from "./spans";
import type { Timeline } from "./timeline";

const SUMS = [
  "kernels",
  "copies",
  "memsets",
  "withoutBytes",
  "bytes",
  "copyingNs",
  "gpuNs",
  "blockedNs",
] as const;

class Totals {
  kernels = 0;
  copies = 0;
  memsets = 0;
  withoutBytes = 0;
  bytes = 0;
  /** The whole time of the copies whose size is known, for their bandwidth. */
  copyingNs = 0;
  gpuNs = 0;
  longestNs = 0;
  blockedNs = 0;

  count(timeline: Timeline, event: number, [start, end]: Span): void {
    const ns = Math.min(timeline.end(event), end) - Math.max(timeline.start[event], start);
    const kind = timeline.kind(event);
    if (kind > Kind.memset) {
      this.blockedNs += ns;
      return;
    }
    this.gpuNs += ns;
    this.longestNs = Math.max(this.longestNs, ns);
    if (kind === Kind.kernel) this.kernels++;
    if (kind === Kind.memset) this.memsets++;
    if (kind !== Kind.copy) return;
    const bytes = timeline.detail("bytes", event);
    this.copies++;
    this.bytes += bytes ?? 0;
    if (bytes === undefined) this.withoutBytes++;
    else this.copyingNs += timeline.duration(event);
  }

  add(other: Totals): this {
    for (const sum of SUMS) this[sum] += other[sum];
    this.longestNs = Math.max(this.longestNs, other.longestNs);
    return this;
  }
}

type Fields = (own: Totals, inclusive: Totals, all: Totals) => Record<string, Value>;

const FIELDS: Record<string, Fields> = {
  kernels: (own, _, all) => ({
    total_ns: own.gpuNs,
    share: own.gpuNs / (all.gpuNs || 1),
    count: own.kernels,
    mean_ns: Math.round(own.gpuNs / own.kernels),
    max_ns: own.longestNs,
  }),
  copies: (own) => ({
    total_ns: own.gpuNs,
    count: own.copies,
    bytes: own.withoutBytes < own.copies ? own.bytes : null,
    bandwidth: own.copyingNs ? (own.bytes * 1e9) / own.copyingNs : null,
    without_bytes: own.withoutBytes,
  }),
  lines: (own, inclusive) => ({
    gpu_ns: own.gpuNs || null,
    inclusive_gpu_ns: inclusive.gpuNs || null,
    kernels: own.kernels || null,
    memcpy_bytes: own.bytes || null,
    blocked_ns: own.blockedNs || null,
  }),
  ranges: (_, inclusive) => ({
    gpu_ns: inclusive.gpuNs,
    kernels: inclusive.kernels,
    memcpy_bytes: inclusive.bytes,
  }),
  operators: (own, inclusive) => ({
    gpu_ns: own.gpuNs,
    inclusive_gpu_ns: inclusive.gpuNs,
    kernels: own.kernels,
  }),
};

function totalsByKey(charges: Charges, timeline: Timeline, span: Span) {
  const classes: ({ keys: Key[]; totals: Totals } | undefined)[] = [];
  for (const track of charges.tracks) {
    const [first, stop] = overlapping(track, span);
    for (let event = first; event < stop; event++) {
      const kind = charges.classify(event);
      if (kind < 0) continue;
      const { totals } = (classes[kind] ??= { keys: charges.keys(event), totals: new Totals() });
      totals.count(timeline, event, span);
    }
  }
  const [byKey, all] = [new Map<Key | undefined, { own: Totals; inclusive: Totals }>(), new Totals()];
  for (const { keys, totals } of classes.filter((entry) => entry !== undefined)) {
    all.add(totals);
    for (const key of new Set(keys)) {
      if (!byKey.has(key)) byKey.set(key, { own: new Totals(), inclusive: new Totals() });
      byKey.get(key)!.inclusive.add(totals);
      if (key === keys.at(-1)) byKey.get(key)!.own.add(totals);
    }
  }
  return { byKey, all };
}

/** A table of the whole trace, redone for a selection. Columns that cannot be redone are left out. */
export function within(table: Table, timeline: Timeline, span: Span): Table {
  if (table.id === "steps") {
    const rows = table.rows.filter((row) => row.span![0] < span[1] && row.span![1] > span[0]);
    return { ...table, rows, caption: "The steps that reach into the selection, whole." };
  }
  const charges = chargesFor(table.id, timeline);
  if (!charges) return { ...table, caption: `For the whole trace, not the selection. ${table.caption}` };
  const { byKey, all } = totalsByKey(charges, timeline, span);
  const fields = FIELDS[table.id];
  const none = { own: new Totals(), inclusive: new Totals() };
  // Source is read in its order, with its idle lines.
  const isSource = table.id === "lines";
  const rows = table.rows.flatMap((row): TableRow[] => {
    const found = byKey.get(row.key) ?? (isSource ? none : undefined);
    return found ? [{ ...row, ...fields(found.own, found.inclusive, all) }] : [];
  });
  const redone = fields(none.own, none.own, all);
  const columns = table.columns.filter(
    ([field, , unit]) => unit === "text" || unit === "code" || field in redone,
  );
  const [cost] = columns.find(([, , , bar]) => bar)!;
  if (!isSource) rows.sort((a, b) => (b[cost] as number) - (a[cost] as number));
  return { ...table, columns, rows };
}

/** In the words of the whole trace's verdict, which gpuprof_ext/view/content.py writes. */
export function selectionVerdict(timeline: Timeline, span: Span): string {
  const [totals, tracks] = [new Totals(), timeline.tracks.filter(({ band }) => band.isWork)];
  for (const track of tracks) {
    const [first, stop] = overlapping(track, span);
    for (let event = first; event < stop; event++) totals.count(timeline, event, span);
  }
  const gpus = new Set(tracks.map(({ band }) => band.group)).size;
  const subject = gpus < 2 ? "GPU" : `At least one of ${gpus} GPUs`;
  const length = span[1] - span[0];
  const busy = formatShare(covered(timeline.busy, span) / length);
  const work = workInWords(totals, timeline.header.activities);
  return `${subject} busy ${busy} of the selected ${formatDuration(length)}: ${work}`;
}

function workInWords({ kernels, copies, memsets, bytes, withoutBytes }: Totals, asked: string[]): string {
  const recorded = (activity: string) => asked.length === 0 || asked.includes(activity);
  const work = [recorded("kernel") ? counted(kernels, "kernel") : "kernels not recorded"];
  if (copies) {
    const known = `${withoutBytes ? "at least " : ""}${formatBytes(bytes)}`;
    work.push(`${counted(copies, "copy", "copies")} (${withoutBytes < copies ? known : "size unknown"})`);
  } else if (!recorded("memcpy")) work.push("copies not recorded");
  if (memsets) work.push(counted(memsets, "memset"));
  return work.join(", ");
}
