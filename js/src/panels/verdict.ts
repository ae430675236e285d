/** The verdict for a selection, in the words of the whole trace's. */

import { counted, formatBytes, formatDuration, formatShare } from "../data/format";
import { Kind, type Span } from "../data/protocol";
import { covered } from "../data/spans";
import type { Timeline } from "../data/timeline";

export function selectionVerdict(timeline: Timeline, span: Span): string {
  const [counts, tracks] = [[0, 0, 0], timeline.tracks.filter(({ band }) => band.isWork)];
  let [bytes, sized] = [0, 0];
  timeline.eachWithin(tracks, span, (event) => {
    counts[timeline.kind(event)]++;
    const size = timeline.kind(event) === Kind.copy ? timeline.detail("bytes", event) : undefined;
    if (size !== undefined) [bytes, sized] = [bytes + size, sized + 1];
  });
  const [[kernels, copies, memsets], asked] = [counts, timeline.header.activities];
  const recorded = (activity: string) => asked.length === 0 || asked.includes(activity);
  const work = [recorded("kernel") ? counted(kernels, "kernel") : "kernels not recorded"];
  if (copies) {
    const known = `${sized < copies ? "at least " : ""}${formatBytes(bytes)}`;
    work.push(`${counted(copies, "copy", "copies")} (${sized ? known : "size unknown"})`);
  } else if (!recorded("memcpy")) work.push("copies not recorded");
  if (memsets) work.push(counted(memsets, "memset"));
  const gpus = new Set(tracks.map(({ band }) => band.group)).size;
  const subject = gpus < 2 ? "GPU" : `At least one of ${gpus} GPUs`;
  const length = span[1] - span[0];
  const busy = formatShare(covered(timeline.busy, span) / length);
  return `${subject} busy ${busy} of the selected ${formatDuration(length)}: ${work.join(", ")}`;
}
