// A tool call, and the result that the user types for it.

import { element, onEnter, onSubmit } from "./dom.js";
import { TokenText } from "./probabilities.js";

export class CallCard {
  arguments = new TokenText("pre");
  #input = element("textarea", { rows: 2, placeholder: "The tool's result", ariaLabel: "Result", dir: "auto" });
  #form = element("form", {}, this.#input, element("button", {}, "Return it"));
  #id;
  #name;

  constructor(id, name) {
    [this.#id, this.#name] = [id, name];
    const title = element("p", { className: "hint" }, "Calls ", element("code", { className: "name" }, name));
    this.view = element("section", { className: "call" }, title, this.arguments.view);
  }

  /** A reply that was cut short may leave the arguments unfinished. */
  get isWhole() {
    try {
      JSON.parse(this.arguments.text);
      return true;
    } catch {
      return false;
    }
  }

  get hasResult() {
    return this.#input.value !== "";
  }

  askForResult(onEntered) {
    onSubmit(this.#form, onEntered);
    onEnter(this.#input, onEntered);
    this.view.append(this.#form);
  }

  markCut() {
    this.view.append(element("p", { className: "hint" }, "Cut short, and left out of the conversation."));
  }

  focus() {
    this.#input.focus();
  }

  close(wasAnswered) {
    this.#form.remove();
    if (!this.hasResult) return;
    this.view.append(element("pre", { className: "result text" }, this.#input.value));
    if (!wasAnswered) this.view.append(element("p", { className: "hint" }, "This result was not sent."));
  }

  call() {
    const called = { name: this.#name, arguments: this.arguments.text };
    return { id: this.#id, type: "function", function: called };
  }

  result() {
    return { role: "tool", tool_call_id: this.#id, content: this.#input.value };
  }
}
