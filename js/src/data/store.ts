/** A trace, as far as it has arrived. All views of a widget share it. */

import { Emitter } from "./emitter";
import { unpack, type Message, type Report, type TimelineHeader } from "./protocol";
import { Timeline } from "./timeline";

export class Store extends Emitter<"report" | "timeline" | "progress" | "export"> {
  report?: Report;
  /** The latest one that is complete. */
  timeline?: Timeline;
  exported?: Uint8Array<ArrayBuffer>;
  failure = "";
  private arriving?: Timeline;

  /** From 0 to 1, for the detail that follows a sketch. */
  get progress(): number {
    return this.arriving ? this.arriving.received / this.arriving.header.count : 0;
  }

  receive({ type, data }: Message): void {
    if (type === "report") {
      this.report = unpack<Report>(data).body;
      this.emit("report");
    } else if (type === "timeline") {
      const { body, arrays } = unpack<TimelineHeader>(data);
      this.advance(new Timeline(body, arrays));
    } else if (type === "events" && this.arriving) {
      this.arriving.append(unpack(data).arrays);
      this.advance(this.arriving);
    } else if (type === "export" || type === "failure") {
      this.exported = type === "export" ? data : undefined;
      this.failure = type === "failure" ? new TextDecoder().decode(data) : "";
      this.emit("export");
    }
  }

  private advance(timeline: Timeline): void {
    const complete = timeline.received === timeline.header.count;
    this.arriving = complete ? undefined : timeline;
    if (complete) this.timeline = timeline;
    this.emit(complete ? "timeline" : "progress");
  }
}
