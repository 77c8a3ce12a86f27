// One reply of the model's, built from a stream's chunks: reasoning, text and tool calls.

import { Alignment } from "./alignment.js";
import { CallCard } from "./call.js";
import { copyButton, element } from "./dom.js";
import { TokenText } from "./probabilities.js";
import { Prose } from "./prose.js";

const ENDINGS = { length: "reached the token limit", abort: "ended by the server", error: "failed" };

export class Reply {
  hasBegun = false;
  isJson = false; // if so, its text is not Markdown
  #state = element("span", { className: "state" }, "Waiting…");
  #footer = element("footer", {}, this.#state);
  view = element("article", { className: "reply" }, this.#footer);
  #alignment = new Alignment();
  #reasoning;
  #content;
  #calls = [];
  #finishReason;
  #usage;
  #times = { asked: performance.now() };
  #onResults;

  /** `onResults` gets a tool message for each call, once the user has typed them all. */
  constructor(onResults) {
    this.#onResults = onResults;
  }

  add(chunk) {
    this.#usage = chunk.usage ?? this.#usage;
    const [choice] = chunk.choices;
    if (!choice) return;
    if (!this.hasBegun) this.#state.textContent = "Writing…";
    this.hasBegun = true;
    this.#times.last = performance.now();
    this.#times.first ??= this.#times.last;
    this.#finishReason = choice.finish_reason;
    this.#alignment.addTokens(choice.logprobs?.content ?? []);
    const { reasoning, content, tool_calls: calls } = choice.delta;
    if (reasoning) this.#write((this.#reasoning ??= this.#openReasoning()), reasoning);
    if (content) this.#write((this.#content ??= this.#openContent()), content);
    for (const { index, id, function: part } of calls ?? []) {
      const card = (this.#calls[index] ??= this.#openCall(id, part.name));
      if (part.arguments) this.#write(card.arguments, part.arguments);
    }
  }

  /** `failure` is the cause, in words, if the stream broke. `wasStopped` is the user's doing. */
  finish(failure, wasStopped) {
    const isWhole = this.#usage && this.#finishReason;
    const cut = wasStopped ? "Stopped" : `Cut short. ${failure ?? ""}`;
    this.#state.textContent = isWhole ? this.#account().join(" · ") : cut;
    this.#state.classList.toggle("error", !isWhole && !wasStopped);
    if (this.#content instanceof Prose) this.#content.draw();
    if (this.#content) this.#footer.append(copyButton("Copy reply", () => this.#content.text));
    const calls = this.#wholeCalls();
    for (const card of this.#calls.filter((one) => !one.isWhole)) card.markCut();
    for (const card of calls) {
      card.askForResult(() => {
        const unanswered = calls.find((other) => !other.hasResult);
        if (unanswered) unanswered.focus();
        else this.#onResults(calls.map((other) => other.result()));
      });
    }
  }

  /** Whether there is a call that waits for its result. */
  focusResult() {
    const [first] = this.#wholeCalls();
    first?.focus();
    return Boolean(first);
  }

  /** The conversation has moved on, so no result can be given any more. */
  closeCalls(wereAnswered) {
    for (const card of this.#calls) card.close(wereAnswered);
  }

  /** What later requests are told of this reply. */
  message() {
    const calls = this.#wholeCalls().map((card) => card.call());
    return {
      role: "assistant",
      content: this.#content?.text ?? "",
      reasoning: this.#reasoning?.text,
      tool_calls: calls.length ? calls : undefined,
    };
  }

  #wholeCalls() {
    return this.#calls.filter((card) => card.isWhole);
  }

  #write(target, text) {
    target.append(this.#alignment.split(text, target));
  }

  #openReasoning() {
    const text = new TokenText("div");
    const title = element("summary", {}, "Reasoning");
    this.#footer.before(element("details", { className: "reasoning", open: true }, title, text.view));
    return text;
  }

  #openContent() {
    const text = this.isJson ? new TokenText("pre") : new Prose();
    text.view.classList.add("content");
    this.#footer.before(text.view);
    return text;
  }

  #openCall(id, name) {
    const card = new CallCard(id, name);
    this.#footer.before(card.view);
    return card;
  }

  #account() {
    const { asked, first, last } = this.#times;
    const count = this.#usage.completion_tokens;
    return [
      `${count.toLocaleString("en")} ${count === 1 ? "token" : "tokens"}`,
      last - first > 20 && `${Math.round(((count - 1) * 1000) / (last - first))} tok/s`,
      `first in ${Math.round(first - asked)} ms`,
      ENDINGS[this.#finishReason],
    ].filter(Boolean);
  }
}
