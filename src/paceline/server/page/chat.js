// The conversation: its history, and one request at a time.

import { streamJson } from "./api.js";
import { byId, element, onSubmit, say } from "./dom.js";
import { explainTokensIn } from "./probabilities.js";
import { Reply } from "./reply.js";
import { chatRequest } from "./settings.js";

const NEAR_END_PX = 40;
const [messages, box, scroller] = ["messages", "message", "scroller"].map(byId);

let history = [];
let lastReply = null;
let running = null; // the open request's AbortController
let follows = true; // whether the view keeps to the newest text

export function startChat() {
  onSubmit(byId("composer"), send);
  box.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    send();
  };
  byId("stop").onclick = () => running?.abort();
  byId("new-chat").addEventListener("click", clear);
  followNewText();
  explainTokensIn(messages, scroller);
}

async function send() {
  const content = box.value;
  if (running || !content.trim()) return;
  const bubble = element("div", { className: "user text", dir: "auto" }, content);
  messages.append(bubble);
  box.value = "";
  if (await answer([{ role: "user", content }])) return;
  if (bubble.isConnected) box.value = [content, box.value].filter(Boolean).join("\n");
  bubble.remove();
}

/** Resolves to whether a reply began. If none did, the history is as it was. */
async function answer(news) {
  const [asked, earlier] = [history, lastReply];
  const reply = new Reply(sendResults);
  const { signal } = setRunning(new AbortController());
  say(byId("chat-error"), null);
  messages.append(reply.view);
  follows = true;
  try {
    const request = chatRequest([...asked, ...news]);
    for await (const chunk of streamJson("v1/chat/completions", request, signal)) {
      if (!reply.hasBegun) earlier?.closeCalls(news[0].role === "tool");
      reply.add(chunk);
    }
  } catch (error) {
    if (!signal.aborted) say(byId("chat-error"), error.message);
  }
  setRunning(null);
  if (asked !== history || !reply.hasBegun) {
    reply.view.remove();
    return false;
  }
  reply.finish();
  history.push(...news, reply.message());
  lastReply = reply;
  return true;
}

function sendResults(results) {
  if (!running) answer(results);
}

function setRunning(controller) {
  const hadFocus = document.activeElement.matches("#send, #stop");
  running = controller;
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
  messages.setAttribute("aria-busy", Boolean(running));
  if (hadFocus) box.focus();
  return controller;
}

function clear() {
  running?.abort();
  history = [];
  lastReply = null;
  messages.replaceChildren();
  say(byId("chat-error"), null);
  box.focus();
}

/** Scrolling up stops it, and scrolling to the end starts it again. */
function followNewText() {
  let lastTop = 0;
  scroller.addEventListener("scroll", () => {
    const { scrollTop, scrollHeight, clientHeight } = scroller;
    if (scrollHeight - scrollTop - clientHeight < NEAR_END_PX) follows = true;
    else if (scrollTop < lastTop) follows = false;
    lastTop = scrollTop;
  });
  new ResizeObserver(() => {
    if (follows) scroller.scrollTop = scroller.scrollHeight;
  }).observe(messages);
}
