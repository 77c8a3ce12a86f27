// Failures, in the words of the page's own fields, and only for as long as they are true.

import { say } from "./dom.js";

const READING_MS = 5000;
const API_ADVICE = /(?<=\. )[^.]*\b(?:truncate_prompt_tokens|mm_processor_kwargs)\b.*/;
const passing = new Map(); // the elements that tell of an outage, and since when

/** The request was not at fault, and may work later. */
export class Outage extends Error {}
export class Unauthorized extends Outage {}

/** Shows the error, or hides the element if there is none. */
export function report(target, error, wording) {
  say(target, error && reword(error, wording));
  if (error instanceof Outage) passing.set(target, performance.now());
  else passing.delete(target);
}

/** The server is well. An outage too short for the page to notice is first left to be read. */
export function clearOutages(hasRecovered) {
  for (const [target, since] of passing) {
    if (hasRecovered || performance.now() - since > READING_MS) report(target, null);
  }
}

/** `labels` are the page's names for the request's fields. `shorten` says how to send less. */
export function reword({ message, param }, { labels = {}, shorten = "" } = {}) {
  if (param === undefined) return message; // it is not the server's
  const labelOf = (name) => Object.hasOwn(labels, name) && `“${labels[name]}”`;
  const worded = message
    .replace(API_ADVICE, shorten)
    .replace(/ - at `\$\.[^`]*`$/, ".")
    .replace(/`(\w+)[\w.[\]]*`|^\w+\b|\b[a-z]+_\w+/g, (whole, quoted) => labelOf(quoted ?? whole) || whole);
  const label = labelOf(param?.split(".")[0]);
  return label && !worded.includes(label) ? `${label}: ${worded}` : worded;
}
