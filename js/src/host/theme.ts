/** Light or dark, told from what lies behind the viewer, since every host names its themes otherwise. */

export interface Theme {
  dark: boolean;
  background: string;
  text: string;
  muted: string;
  grid: string;
  accent: string;
}

export const FONT = "system-ui, -apple-system, 'Segoe UI', sans-serif";

const LIGHT = { dark: false, text: "#1c2128", muted: "#5f6975", grid: "#e8ebef", accent: "#1f74c4" };
const DARK = { dark: true, text: "#e4e8ee", muted: "#9aa4b1", grid: "#2c3138", accent: "#62aef0" };
export const PAPER = { ...LIGHT, background: "#ffffff" };

/** marimo puts a widget in a shadow tree. */
function around(element: Element): Element | undefined {
  return element.parentElement ?? (element.getRootNode() as Partial<ShadowRoot>).host;
}

/** Red, green, blue and opacity. A computed style may be in any of CSS's colour spaces. */
function channels(color: string): Uint8ClampedArray {
  const context = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true })!;
  context.fillStyle = color;
  context.fillRect(0, 0, 1, 1);
  return context.getImageData(0, 0, 1, 1).data;
}

export function themeBehind(element: Element): Theme {
  for (let behind = around(element); behind; behind = around(behind)) {
    const color = getComputedStyle(behind).backgroundColor;
    if (color === "rgba(0, 0, 0, 0)") continue;
    const [red, green, blue, alpha] = channels(color);
    if (alpha === 255) {
      const background = `rgb(${red}, ${green}, ${blue})`;
      return { ...(0.3 * red + 0.6 * green + 0.1 * blue < 128 ? DARK : LIGHT), background };
    }
  }
  return PAPER;
}

export function onThemeChange(listener: () => void, signal: AbortSignal): void {
  const observer = new MutationObserver(listener);
  for (const element of [document.documentElement, document.body])
    observer.observe(element, { attributes: true });
  signal.addEventListener("abort", () => observer.disconnect());
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", listener, { signal });
}
