// The conversation: its history, and one request at a time.

import { streamJson } from "./api.js";
import { attach, hasImages, imageOf, putBack, takeImages } from "./attachments.js";
import { byId, element, onEnter, onSubmit, RunButtons } from "./dom.js";
import { report, reword } from "./errors.js";
import { explainTokensIn } from "./probabilities.js";
import { Reply } from "./reply.js";
import { served } from "./served.js";
import { chatRequest, WORDING } from "./settings.js";

const NEAR_END_PX = 40;
const [messages, box, scroller, problem] = ["messages", "message", "scroller", "chat-error"].map(byId);
const buttons = new RunButtons(byId("send"), byId("stop"));

let chat = { history: [], lastReply: null };
let cleared = null; // the chat before this one, with its elements as `views`
let follows = true; // whether the view keeps to the newest text

export function startChat() {
  onSubmit(byId("composer"), send);
  onEnter(box, send);
  byId("new-chat").addEventListener("click", clear);
  byId("bring-back").onclick = bringBack;
  byId("attach").onclick = () => byId("image-files").click();
  byId("image-files").onchange = ({ target }) => {
    takeFiles([...target.files]);
    target.value = "";
  };
  addEventListener("beforeunload", (event) => {
    if (messages.firstChild || box.value || hasImages()) event.preventDefault(); // the browser asks
  });
  followNewText();
  explainTokensIn(messages, scroller);
}

export function takeFiles(files) {
  report(problem, served.why_no_images ? new Error(served.why_no_images) : null);
  if (!served.why_no_images) attach(files).catch((error) => report(problem, error));
  box.focus();
}

async function send() {
  if (buttons.isRunning) return;
  const images = await takeImages();
  const text = box.value;
  if (buttons.isRunning || !(text.trim() || images.length)) return putBack(images);
  const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  const content = images.length ? [...parts, ...(text ? [{ type: "text", text }] : [])] : text;
  const pictures = images.length ? [element("div", { className: "pictures" }, ...images.map(imageOf))] : [];
  const bubble = element("div", { className: "user text", dir: "auto" }, ...pictures, text);
  messages.append(bubble);
  box.value = "";
  box.focus();
  if (await answer([{ role: "user", content }])) return;
  box.value = [text, box.value].filter(Boolean).join("\n");
  putBack(images);
  bubble.remove();
}

/** Resolves to whether a reply began. If none did, the history is as it was. */
async function answer(news) {
  const [own, signal] = [chat, buttons.start()];
  const reply = new Reply((results) => buttons.isRunning || answer(results));
  let failure = null;
  report(problem, null);
  messages.append(reply.view);
  messages.ariaBusy = follows = true;
  try {
    const request = chatRequest([...own.history, ...news]);
    reply.isJson = "response_format" in request;
    for await (const chunk of streamJson("v1/chat/completions", request, signal)) {
      if (!reply.hasBegun) own.lastReply?.closeCalls(news[0].role === "tool");
      reply.add(chunk);
    }
  } catch (error) {
    if (!signal.aborted) failure = error;
  }
  buttons.end();
  messages.ariaBusy = false;
  if (!reply.hasBegun) {
    report(problem, failure, WORDING);
    reply.view.remove();
    return false;
  }
  reply.finish(failure && reword(failure, WORDING), signal.aborted);
  own.history.push(...news, reply.message());
  own.lastReply = reply;
  const isTyping = document.activeElement.matches("input, select, textarea") && document.activeElement.value;
  if (!isTyping && !reply.focusResult() && document.activeElement === byId("send")) box.focus();
  return true;
}

function clear() {
  buttons.abort();
  report(problem, null);
  box.focus();
  if (!messages.firstChild) return;
  cleared = Object.assign(chat, { views: new DocumentFragment() });
  cleared.views.append(...messages.children);
  chat = { history: [], lastReply: null };
  byId("bring-back").hidden = false;
}

/** It is offered only while the new chat is empty. */
function bringBack() {
  messages.append(cleared.views);
  [chat, cleared] = [cleared, null];
  byId("bring-back").hidden = true;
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
  const observer = new ResizeObserver(() => {
    if (follows) scroller.scrollTop = scroller.scrollHeight;
  });
  for (const part of [messages, scroller]) observer.observe(part);
}
