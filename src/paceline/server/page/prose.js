// A reply's text, drawn as Markdown while it streams.
//
// At most once a frame, the last two blocks are parsed again, since only those can still change. Elements
// that are the same stay in place, and so does a selection in them.

import { copyButton, element, sleep } from "./dom.js";
import { parseMarkdown } from "./markdown.js";
import { spanOf } from "./probabilities.js";

const ATTRIBUTES = ["tag", "start", "href", "number", "align", "language"];
const REST = 3; // times as long as a drawing took, so that a huge block leaves the page free for its user
const MAX_REST_MS = 500;

export class Prose {
  text = "";
  view = element("div", { className: "text prose", dir: "auto" });
  #pieces = []; // {start, end, tokens}, which cover the text
  #unsettled = []; // the nodes of the last blocks, each with its element as `view`
  #isStale = false;
  #isDrawing = false;

  append(pieces) {
    for (const { text, tokens } of pieces) {
      this.#pieces.push({ start: this.text.length, end: this.text.length + text.length, tokens });
      this.text += text;
      if (tokens.length) this.view.tabIndex = 0;
    }
    this.#isStale = true;
    if (!this.#isDrawing) this.#keepUp();
  }

  async #keepUp() {
    this.#isDrawing = true;
    while (this.#isStale) {
      await new Promise(requestAnimationFrame);
      const began = performance.now();
      this.draw();
      await sleep(0); // until the browser has laid it out
      await sleep(Math.min(REST * (performance.now() - began), MAX_REST_MS));
    }
    this.#isDrawing = false;
  }

  draw() {
    this.#isStale = false;
    const blocks = parseMarkdown(this.text, this.#unsettled[0]?.from ?? 0);
    this.#update(this.view, this.#unsettled, blocks);
    this.#unsettled = blocks.slice(-2);
  }

  /** The elements of `before` are the last in `parent`. They become those of `nodes`. */
  #update(parent, before, nodes) {
    for (const gone of before.slice(nodes.length)) gone.view.remove();
    nodes.forEach((node, index) => {
      const old = before[index];
      const isKept = old && ATTRIBUTES.every((name) => old[name] === node[name]) && !(old.end > node.end);
      [node.view, node.inside] = isKept ? [old.view, old.inside] : this.#make(node);
      if (node.tag) this.#update(node.inside, isKept ? old.children : [], node.children);
      else this.#write(node.view, isKept ? old.end : node.start, node.end);
      if (!old) parent.append(node.view);
      else if (!isKept) old.view.replaceWith(node.view);
    });
  }

  /** A node's element, and the one that holds its children. */
  #make({ tag = "span", href, number, align, language }) {
    const made = element(tag);
    if (href) Object.assign(made, { href, title: href, target: "_blank", rel: "noopener noreferrer" });
    if (number) made.value = number;
    if (align) made.style.textAlign = align;
    if (tag === "table") return [element("div", { className: "wide" }, made), made];
    if (tag !== "pre") return [made, made];
    const copy = copyButton("Copy code", () => made.textContent.replace(/\r?\n$/, ""));
    const caption = element("figcaption", {}, element("span", {}, language), copy);
    return [element("figure", { className: "listing" }, caption, made), made];
  }

  #write(target, start, end) {
    if (start === end) return;
    let [index, high] = [0, this.#pieces.length];
    while (index < high) {
      const middle = (index + high) >> 1;
      if (this.#pieces[middle].end <= start) index = middle + 1;
      else high = middle;
    }
    for (; start < end; start = this.#pieces[index++].end) {
      const piece = this.#pieces[index];
      target.append(spanOf(this.text.slice(start, Math.min(piece.end, end)), piece.tokens));
    }
  }
}
