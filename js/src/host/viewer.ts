/** The live report. This is the bundle's entry point. */

import { detailsPanel } from "../panels/details";
import { fill, make } from "./dom";
import type { Report, Span } from "../data/protocol";
import { Plot } from "../timeline/plot";
import { State } from "../data/state";
import type { Store } from "../data/store";
import reportStyle from "../styles/report.css";
import tablesStyle from "../styles/tables.css";
import timelineStyle from "../styles/timeline.css";
import { tablePanes, type Pane } from "../panels/tables";
import { FONT, onThemeChange, themeBehind } from "./theme";
import { statusLine, toolbar } from "../panels/toolbar";

export { Store } from "../data/store";
export { syncTraits } from "./traits";

interface Options {
  /** The CSS class of the static report, which is hidden for as long as the viewer stands in for it. */
  staticClass: string;
  /** Asks for the .json.gz, which is to reach the store. Absent if there is none to be had. */
  requestExport?: () => void;
  /** Ends the view. */
  signal: AbortSignal;
}

export function mount(
  host: HTMLElement,
  store: Store,
  { staticClass, requestExport, signal }: Options,
): State {
  const state = new State(store, signal);
  let theme = themeBehind(host);
  const plot = new Plot(state, () => theme, signal);
  const root = make("div", "viewer");
  const parts = { root, signal, store, state, plot, theme: () => theme, requestExport };
  const [head, notice, foot, hider] = [make("header"), make("div", "notice"), make("div"), make("style")];
  const style = make("style", "", reportStyle, timelineStyle, tablesStyle);
  // Not in the viewer, since no style reaches out of a shadow tree.
  document.head.append(hider);
  root.append(style, head, toolbar(parts), plot.element);
  root.append(statusLine(parts), notice, detailsPanel(state), foot);
  root.classList.add("tex2jax_ignore", "mathjax_ignore");
  root.style.fontFamily = FONT;
  let panes: Pane[] = [];

  /** The GPU's rows come first, and an earlier highlight would dim them. */
  const showFault = (span: Span) => {
    state.setHighlight(null);
    state.frame(span);
    plot.scrollBy(-(plot.rows?.height ?? 0));
    plot.element.scrollIntoView({ block: "nearest" });
  };

  const showReport = () => {
    const { report } = store;
    if (!report) return fill(head, make("div", "verdict muted", "Adding up…"));
    if (panes.length === 0) panes = tablePanes(report.tables, state, parts.theme, signal);
    fill(head, ...heading(report, showFault));
    const footer = make("footer", "muted", ...report.footer.map((line) => make("div", "", line)));
    fill(foot, ...panes.map((pane) => pane.element), footer);
  };

  /** Until there is a timeline to draw, the static report stays, and the viewer takes no room. */
  let appearance = "";
  const refresh = () => {
    if (!store.timeline || !host.isConnected) return;
    if (!root.parentNode) host.append(root);
    theme = themeBehind(root);
    notice.textContent = store.timeline.header.notice ?? "";
    const now = JSON.stringify([theme, root.clientWidth, devicePixelRatio]);
    if (now === appearance) return;
    appearance = now;
    for (const name of ["background", "text", "muted", "grid", "accent"] as const) {
      root.style.setProperty(`--gp-${name}`, theme[name]);
    }
    root.style.colorScheme = root.dataset.theme = theme.dark ? "dark" : "light";
    plot.layOut();
    for (const pane of panes) if (pane.element.dataset.table === "steps") pane.draw();
    if (plot.isDrawn) hider.textContent = `.${CSS.escape(staticClass)} { display: none !important }`;
  };

  const observer = new ResizeObserver(() => requestAnimationFrame(() => signal.aborted || refresh()));
  observer.observe(host);
  onThemeChange(refresh, signal);
  addEventListener("resize", refresh, { signal });
  store.on(["report"], showReport, signal);
  store.on(["timeline"], refresh, signal);
  signal.addEventListener("abort", () => {
    observer.disconnect();
    root.remove();
    hider.remove();
  });
  showReport();
  refresh();
  return state;
}

function heading(report: Report, showFault: (span: Span) => void): HTMLElement[] {
  const findings = report.findings.map(({ rule, cost, message, place, remedy, span }) => {
    const finding = make(
      "button",
      "finding",
      make("div", "", make("b", "", rule), make("div", "muted", cost)),
      make("div", "", message, make("div", "muted", place && make("code", "", place), remedy)),
    );
    return Object.assign(finding, { title: "Zoom to it", onclick: () => showFault(span) });
  });
  return [
    make("div", "verdict", report.verdict),
    ...report.notes.map((note) => make("div", "muted", note)),
    ...report.warnings.map((warning) => make("div", "warning", make("b", "", "Warning: "), warning)),
    ...findings,
    ...report.outlook.map((sentence) => make("div", "outlook", sentence)),
    ...report.bars.map(partsOfAWhole),
  ];
}

function partsOfAWhole({ title, parts }: Report["bars"][number]): HTMLElement {
  const [strip, legend] = [make("div", "strip"), make("div", "parts", `${title}:`)];
  for (const [label, share, color] of parts) {
    const [part, swatch] = [Object.assign(make("span"), { title: label }), make("span", "", "■ ")];
    [part.style.flexGrow, part.style.background, swatch.style.color] = [String(share), color, color];
    strip.append(part);
    legend.append(make("span", "", swatch, label));
  }
  return make("div", "whole", strip, legend);
}
