type Child = Node | string | false | null | undefined;

/** An element. Strings become text, never markup. Class names get the prefix "gp-". */
export function make<Tag extends keyof HTMLElementTagNameMap>(
  tag: Tag,
  classes = "",
  ...children: Child[]
): HTMLElementTagNameMap[Tag] {
  const element = document.createElement(tag);
  if (classes) element.className = classes.replace(/\S+/g, "gp-$&");
  fill(element, ...children);
  return element;
}

export function fill(element: Element, ...children: Child[]): void {
  element.replaceChildren(...children.filter((child): child is Node | string => Boolean(child)));
}

export function button(
  text: string,
  title: string,
  action: () => void,
  classes = "button",
): HTMLButtonElement {
  return Object.assign(make("button", classes, text), { type: "button", title, onclick: action });
}

/** Give a canvas a size in CSS pixels, and one pixel of its own for each of the screen's. */
export function sizeCanvas(canvas: HTMLCanvasElement, width: number, height: number): void {
  const [across, down] = [width, height].map((length) => Math.max(Math.round(length * devicePixelRatio), 1));
  if (canvas.width !== across || canvas.height !== down) [canvas.width, canvas.height] = [across, down];
  canvas.style.width = `${width}px`;
  canvas.style.height = `${height}px`;
}

/** Follow the pointer, wherever it goes, until its button is released. */
export function followPointer(
  move: (event: PointerEvent) => void,
  release?: (event: PointerEvent) => void,
): void {
  const ended = new AbortController();
  const options = { signal: ended.signal, capture: true };
  const end = (event: PointerEvent) => {
    ended.abort();
    release?.(event);
  };
  addEventListener("pointermove", move, options);
  addEventListener("pointerup", end, options);
  addEventListener("pointercancel", end, options);
}
