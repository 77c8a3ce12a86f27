// Text that knows its tokens, and the box that shows their probabilities.

import { byId, element } from "./dom.js";

const GAP_PX = 6;
const STEPS = { ArrowLeft: -1, ArrowRight: 1 };
const popup = byId("probabilities");
const tokensOf = new WeakMap(); // by span

let chosen = null;

export class TokenText {
  text = "";

  constructor(tag) {
    this.view = element(tag, { className: "text", dir: "auto" });
  }

  append(pieces) {
    for (const { text, tokens } of pieces) {
      this.text += text;
      this.view.append(spanOf(text, tokens));
      if (tokens.length) this.view.tabIndex = 0; // one stop for Tab; the arrow keys do the rest
    }
  }
}

/** On hover, on a tap, and from the keyboard. */
export function explainTokensIn(region, scroller) {
  const tokenAt = (event) => event.target.closest(".token");
  region.addEventListener("pointerover", (event) => {
    if (event.pointerType === "mouse") choose(tokenAt(event));
  });
  region.addEventListener("pointerleave", (event) => {
    if (event.pointerType === "mouse") choose(null);
  });
  document.addEventListener("click", (event) => choose(tokenAt(event)));
  region.addEventListener("focusin", ({ target }) => {
    if (target.matches(".text:focus-visible")) choose(target.querySelector(".token"));
  });
  region.addEventListener("focusout", () => choose(null));
  region.addEventListener("keydown", (event) => {
    if (event.key === "Escape") choose(null);
    if (!(event.key in STEPS) || event.altKey || !event.target.matches(".text")) return;
    event.preventDefault();
    const spans = [...event.target.querySelectorAll(".token")];
    const index = spans.indexOf(chosen);
    choose(index < 0 ? spans[0] : (spans[index + STEPS[event.key]] ?? chosen));
    chosen?.scrollIntoView({ block: "nearest" });
  });
  scroller.addEventListener("scroll", () => (chosen?.isConnected ? place() : choose(null)));
}

/** Text that no token wrote stays plain. */
export function spanOf(text, tokens) {
  if (!tokens.length) return text;
  const chance = Math.exp(tokens.reduce((sum, token) => sum + token.logprob, 0));
  const doubt = chance < 0.1 ? " unlikely" : chance < 0.4 ? " unsure" : "";
  const span = element("span", { className: `token${doubt}` }, text);
  tokensOf.set(span, tokens);
  return span;
}

function choose(span) {
  chosen?.classList.remove("chosen");
  chosen = span;
  popup.hidden = !span;
  if (!span) return;
  span.classList.add("chosen");
  popup.replaceChildren(...tokensOf.get(span).map(tableOf));
  place();
}

/** Under the token if there is room, and always inside the window. */
function place() {
  const around = chosen.getBoundingClientRect();
  const { offsetWidth: width, offsetHeight: height } = popup;
  const { clientWidth, clientHeight } = document.documentElement;
  const fitsBelow = around.bottom + height + 2 * GAP_PX < clientHeight;
  const top = fitsBelow ? around.bottom + GAP_PX : around.top - height - GAP_PX;
  popup.style.top = `${Math.max(GAP_PX, Math.min(top, clientHeight - height - GAP_PX))}px`;
  popup.style.left = `${Math.max(GAP_PX, Math.min(around.left, clientWidth - width - GAP_PX))}px`;
}

function tableOf(drawn) {
  const isDrawn = (other) => other.logprob === drawn.logprob && `${other.bytes}` === `${drawn.bytes}`;
  const listed = (drawn.top_logprobs.length ? [...drawn.top_logprobs] : [drawn]).sort((a, b) => b.logprob - a.logprob);
  const rows = listed.map((token) => {
    const chance = Math.exp(token.logprob);
    const bar = element("div", { className: "bar" });
    bar.style.width = `${100 * chance}%`;
    const cells = [spelling(token), bar, percent(chance)].map((part) => element("td", {}, part));
    return element("tr", { className: isDrawn(token) ? "drawn" : "" }, ...cells);
  });
  return element("table", {}, ...rows);
}

/** With its spaces and line breaks made visible. A part of a character is shown as bytes. */
function spelling({ token, bytes }) {
  try {
    const text = new TextDecoder("utf-8", { fatal: true }).decode(Uint8Array.from(bytes)) || token;
    return text.replaceAll(" ", "·").replaceAll("\n", "↵").replaceAll("\t", "⇥");
  } catch {
    return bytes.map((byte) => `\\x${byte.toString(16).padStart(2, "0")}`).join("");
  }
}

const percent = (chance) => (chance < 0.001 ? "<0.1%" : `${(100 * chance).toFixed(1)}%`);
