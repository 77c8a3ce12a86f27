// Requests to the server that sent this page. Paths are relative, for the sake of proxies.

import { Outage, Unauthorized } from "./errors.js";
import { writeJson } from "./json.js";
import { served } from "./served.js";

const STORED_KEY = `paceline key ${location.pathname}`;
const LOST = "The connection to the server was lost.";

let key = "";
try {
  key = sessionStorage.getItem(STORED_KEY) ?? "";
} catch {} // storage may be switched off

export const hasKey = () => key !== "";

export function setKey(text) {
  key = text.trim();
  try {
    sessionStorage.setItem(STORED_KEY, key);
  } catch {}
}

export async function getJson(path, body, signal) {
  return JSON.parse(await getText(path, body, signal));
}

export async function getText(path, body, signal) {
  return (await request(path, body, signal)).text().catch(() => {
    throw new Outage(LOST);
  });
}

/** The objects of a stream of server-sent events. */
export async function* streamJson(path, body, signal) {
  const response = await request(path, body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Outage(LOST);
    const events = (unfinished + value).split("\n\n");
    unfinished = events.pop();
    for (const event of events.filter((text) => text.startsWith("data: "))) {
      const data = event.slice("data: ".length);
      if (data === "[DONE]") return;
      const parsed = JSON.parse(data);
      if (parsed.error) throw errorOf(parsed.error.code, parsed.error);
      yield parsed;
    }
  }
}

async function request(path, body, signal) {
  // A header holds bytes. This one leaves Authorization free for a proxy's own sign-in.
  const headers = key ? { "x-api-key": String.fromCharCode(...new TextEncoder().encode(key)) } : {};
  const options = { headers, signal, cache: "no-store" };
  if (body instanceof FormData) {
    Object.assign(options, { method: "POST", body });
    checkSize("The recording", body.get("file").size, "Send a shorter one, or compress it.");
  } else if (body) {
    Object.assign(options, { method: "POST", body: writeJson(body) });
    headers["content-type"] = "application/json";
    const cure = body.messages ? "Send fewer or smaller images, or start a new chat." : "Send less.";
    checkSize(body.messages ? "The conversation" : "The text", new Blob([options.body]).size, cure);
  }
  const response = await fetch(path, options).catch(() => {
    throw new Outage("The server did not answer.");
  });
  if (response.ok) return response;
  if (response.status === 401) throw new Unauthorized("The server refused the API key.");
  throw errorOf(response.status, (await response.json().catch(() => null))?.error);
}

/** A browser that is refused in mid-upload may report only a broken connection. */
function checkSize(subject, size, cure) {
  const inMiB = (bytes) => `${Math.ceil((10 * bytes) / 2 ** 20) / 10} MiB`;
  if (size <= served.max_body_bytes) return;
  throw new Error(`${subject} comes to ${inMiB(size)}, and the server takes ${inMiB(served.max_body_bytes)}. ${cure}`);
}

function errorOf(status, told) {
  const error = new (status > 501 ? Outage : Error)(told?.message ?? `The server answered ${status}.`);
  return Object.assign(error, { param: told?.param ?? null });
}
