/** The time of each step, as a small chart. A click zooms to a step. */

import type { Layout, PlotlyHTMLElement } from "plotly.js";
import Plotly from "plotly.js/lib/core";
import { make } from "../host/dom";
import { formatDuration } from "../data/format";
import { PLOT_CONFIG, plotStyle } from "../timeline/axes";
import type { TableRow } from "../data/protocol";
import type { Theme } from "../host/theme";
import { roundStep } from "../timeline/ticks";

const MOST_POINTS = 1000;

export class StepsChart {
  readonly element = make("div", "steps") as unknown as PlotlyHTMLElement;
  private steps?: TableRow[];

  constructor(
    private readonly choose: (step: TableRow) => void,
    private readonly theme: () => Theme,
    signal: AbortSignal,
  ) {
    signal.addEventListener("abort", () => Plotly.purge(this.element));
  }

  draw(rows: TableRow[]): void {
    const [theme, isFirst] = [this.theme(), !this.steps];
    const steps = (this.steps = slowestOfEach(rows, Math.ceil(rows.length / MOST_POINTS)));
    const numbers = steps.map((row) => row.step as number);
    const times = steps.map((row) => row.time_ns as number);
    const slowest = Math.max(...times, 1);
    const tickvals = [0, 1, 2].map((count) => count * roundStep(slowest / 2.5));
    const points = {
      x: numbers,
      y: times,
      mode: "markers",
      marker: { color: times.map((time) => (time === slowest ? "#d55e00" : theme.accent)), size: 6 },
      hovertext: numbers.map((number, at) => `Step ${number}: ${formatDuration(times[at])}`),
      hoverinfo: "text",
    } as const;
    const axis = { fixedrange: true, gridcolor: theme.grid, zerolinecolor: theme.grid };
    const layout: Partial<Layout> = {
      ...plotStyle(theme),
      width: Math.min(this.element.clientWidth || 640, 640),
      height: 110,
      margin: { l: 60, r: 8, t: 6, b: 20 },
      xaxis: {
        ...axis,
        showgrid: false,
        zeroline: false,
        tickformat: "d",
        dtick: roundStep((Math.max(...numbers) - Math.min(...numbers)) / 10),
      },
      yaxis: { ...axis, range: [0, slowest * 1.15], tickvals, ticktext: tickvals.map(formatDuration) },
    };
    void Plotly.react(this.element, [points], layout, PLOT_CONFIG);
    if (!isFirst) return;
    this.element.on("plotly_click", ({ points: [point] }) => this.choose(this.steps![point.pointIndex]));
  }
}

function slowestOfEach(rows: TableRow[], size: number): TableRow[] {
  return Array.from({ length: Math.ceil(rows.length / size) }, (_, group) =>
    rows.slice(group * size, (group + 1) * size).reduce((a, b) => (b.time_ns! > a.time_ns! ? b : a)),
  );
}
