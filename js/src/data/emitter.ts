export class Emitter<Topic extends string> {
  private readonly target = new EventTarget();

  on(topics: Topic[], listener: () => void, signal?: AbortSignal): void {
    for (const topic of topics) this.target.addEventListener(topic, listener, { signal });
  }

  protected emit(topic: Topic): void {
    this.target.dispatchEvent(new Event(topic));
  }
}
