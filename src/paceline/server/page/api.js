// Requests to the server that sent this page. Paths are relative, for the sake of proxies.

const STORED_KEY = `paceline key ${location.pathname}`;

export class Unauthorized extends Error {}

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
  return (await request(path, body, signal)).json();
}

/** The objects of a stream of server-sent events. */
export async function* streamJson(path, body, signal) {
  const response = await request(path, body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection ended before the reply did.");
    const events = (unfinished + value).split("\n\n");
    unfinished = events.pop();
    for (const event of events.filter((text) => text.startsWith("data: "))) {
      const data = event.slice("data: ".length);
      if (data === "[DONE]") return;
      const parsed = JSON.parse(data);
      if (parsed.error) throw new Error(parsed.error.message);
      yield parsed;
    }
  }
}

async function request(path, body, signal) {
  // A header holds bytes. This one leaves Authorization free for a proxy's own sign-in.
  const headers = key ? { "x-api-key": String.fromCharCode(...new TextEncoder().encode(key)) } : {};
  const options = { headers, signal, cache: "no-store" };
  if (body) {
    Object.assign(options, { method: "POST", body: JSON.stringify(body) });
    headers["content-type"] = "application/json";
  }
  const response = await fetch(path, options).catch(() => {
    throw new Error("The server does not answer.");
  });
  if (response.ok) return response;
  if (response.status === 401) throw new Unauthorized("The server refused the API key.");
  const refusal = await response.json().catch(() => null);
  throw new Error(refusal?.error?.message ?? `The server answered ${response.status}.`);
}
