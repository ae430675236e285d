/** The strip that shows the whole trace, and where in it the view lies. */

import { followPointer, make, sizeCanvas } from "../host/dom";
import { paintUtilisation } from "./paint";
import type { Span } from "../data/protocol";
import type { State } from "../data/state";
import type { Theme } from "../host/theme";

const HEIGHT = 26;

export class Overview {
  private readonly canvas = make("canvas");
  private readonly window = make("div", "window");
  readonly element = make("div", "overview", this.canvas, this.window);

  constructor(private readonly state: State) {
    this.element.title = "The whole trace. Drag to choose what is in view.";
    this.element.onpointerdown = (event) => this.drag(event);
  }

  paint(width: number, theme: Theme): void {
    const { canvas, state } = this;
    sizeCanvas(canvas, width, HEIGHT);
    const context = canvas.getContext("2d")!;
    context.clearRect(0, 0, canvas.width, canvas.height);
    context.fillStyle = theme.muted;
    context.globalAlpha = 0.55;
    paintUtilisation(context, state.timeline!.busy, state.extent, canvas.height, canvas.height - 2);
  }

  showRange([start, end]: Span): void {
    const [first, last] = this.state.extent;
    this.window.style.left = `${(100 * (start - first)) / (last - first)}%`;
    this.window.style.width = `${(100 * (end - start)) / (last - first)}%`;
  }

  /** A drag moves the window if it begins there, and otherwise draws a new one. A click centres it. */
  private drag(down: PointerEvent): void {
    const { state } = this;
    const [box, [first, last], [start, end]] = [
      this.canvas.getBoundingClientRect(),
      state.extent,
      state.range,
    ];
    const timeAt = ({ clientX }: PointerEvent) =>
      first + Math.min(Math.max((clientX - box.left) / box.width, 0), 1) * (last - first);
    const from = timeAt(down);
    const slides = down.target === this.window && end - start < last - first;
    let moved = false;
    followPointer(
      (event) => {
        const to = timeAt(event);
        moved ||= Math.abs(event.clientX - down.clientX) > 2;
        if (moved && slides) state.setRange([start + to - from, end + to - from]);
        else if (moved) state.setRange([Math.min(from, to), Math.max(from, to)]);
      },
      () => moved || state.setRange([from - (end - start) / 2, from + (end - start) / 2]),
    );
  }
}
