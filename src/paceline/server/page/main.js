// Follows what the server runs and how it is, and shows the parts of the page that suit that.

import { getJson, hasKey, setKey } from "./api.js";
import { startChat, takeFiles } from "./chat.js";
import { byId, element, onSubmit, say } from "./dom.js";
import { clearOutages, Unauthorized } from "./errors.js";
import { watchLoad } from "./load.js";
import { clearRanking, startRanking } from "./ranking.js";
import { served } from "./served.js";
import { fitSettings } from "./settings.js";
import { startSpeech, takeRecording } from "./speech.js";

const VIEWS = ["chat", "pooling", "speech", "no-template", "no-tokenizer", "unavailable", "sign-in"];
const picker = byId("base-model");

let wanted = new URLSearchParams(location.search).get("model");
let latest; // the server's last report
let asked = null; // {id, controller, hasFailed}: the model that is shown, or is about to be
let view = null;
let wasWell = true;

async function connect() {
  await watchLoad(follow, showTrouble);
  asked = null;
  say(byId("status"), null);
  showOnly("sign-in");
  showPanel(false);
  byId("key-error").hidden = !hasKey();
  byId("key").select();
}

function follow(report) {
  latest = report;
  const { models, started } = report;
  const model = models.find(({ name }) => name === wanted) ?? models[0];
  if (JSON.stringify(models.map(({ name }) => name)) !== JSON.stringify([...picker.options].map(({ value }) => value))) {
    picker.replaceChildren(...models.map(({ name }) => element("option", { value: name }, name)));
  }
  if (picker.value !== model.name) picker.value = model.name;
  picker.hidden = models.length < 2;
  showTrouble(model.trouble);
  const id = `${started} ${model.name}`; // a server that was started again may have other options
  if (asked?.id !== id || (asked.hasFailed && model.is_loaded)) describe(model, id);
}

function showTrouble(trouble) {
  if (byId("status").textContent !== (trouble ?? "")) say(byId("status"), trouble);
  if (!trouble) clearOutages(!wasWell);
  wasWell = !trouble;
}

/** A model that has never been loaded is loaded for this. One that fails is not asked again unbidden. */
async function describe({ name, is_loaded: isLoaded }, id) {
  asked?.controller.abort();
  const request = (asked = { id, controller: new AbortController() });
  if (name !== served.names?.[0]) {
    clearRanking();
    if (isLoaded) showOnly(null);
    else showUnavailable(`Loading ${name}…`, null);
  }
  try {
    showModel(await getJson(`page/model?model=${encodeURIComponent(name)}`, null, request.controller.signal));
  } catch (error) {
    if (request !== asked || error instanceof Unauthorized) return;
    request.hasFailed = true;
    showUnavailable(`${name} is not available`, error.message);
  }
}

function showModel(model) {
  Object.assign(served, model);
  const context = `context of ${model.max_model_len.toLocaleString("en")} tokens`;
  const facts = [picker.hidden && model.names[0], model.mode !== "speech" && context, `on ${model.device}`];
  document.title = `${model.names[0]} · paceline`;
  byId("served").textContent = facts.filter(Boolean).join(" · ");
  byId("embeds").hidden = !model.embeds;
  byId("attach").hidden = Boolean(model.why_no_images);
  fitSettings();
  showOnly(model.mode);
  if (document.activeElement === document.body || document.activeElement.closest("#sign-in")) {
    byId("message").focus();
  }
}

function showUnavailable(title, cause) {
  byId("served").textContent = "";
  byId("unavailable").querySelector("h2").textContent = title;
  say(byId("unavailable-error"), cause);
  byId("retry").hidden = !cause;
  showOnly("unavailable");
}

function showOnly(name) {
  view = name;
  for (const id of VIEWS) byId(id).hidden = id !== view;
  for (const id of ["settings", "new-chat"]) byId(id).hidden = view !== "chat";
  for (const id of ["panel", "toggle-panel"]) byId(id).hidden = view === "sign-in";
  byId("toggle-panel").textContent = view === "chat" ? "Settings" : "Load";
}

/** Only a narrow window ever hides it. */
function showPanel(isShown) {
  document.body.classList.toggle("shows-panel", isShown);
  byId("toggle-panel").setAttribute("aria-expanded", isShown);
}

/** A file is caught wherever it is dropped, or the browser would open it in the page's place. */
function catchFiles() {
  const take = (files) => ({ chat: takeFiles, speech: takeRecording })[view]?.([...files]);
  document.addEventListener("dragover", (event) => {
    if (event.dataTransfer.types.includes("Files")) event.preventDefault();
  });
  document.addEventListener("drop", (event) => {
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    take(event.dataTransfer.files);
  });
  document.addEventListener("paste", ({ clipboardData: { files, types } }) => {
    // Text from an office program comes with a picture of itself.
    const isText = types.includes("text/plain") && types.includes("text/html");
    if (files.length && !isText) take(files);
  });
}

function choose() {
  wanted = picker.value;
  history.replaceState(null, "", `?${new URLSearchParams({ model: wanted })}`);
  asked?.controller.abort();
  asked = null;
  follow(latest);
}

onSubmit(byId("sign-in"), () => {
  setKey(byId("key").value);
  byId("sign-in").hidden = true; // so that it cannot start a second round of polling
  connect();
});
picker.onchange = byId("retry").onclick = choose;
byId("toggle-panel").onclick = () => showPanel(!document.body.classList.contains("shows-panel"));
byId("new-chat").addEventListener("click", () => showPanel(false));
catchFiles();
startChat();
startRanking();
startSpeech();
connect();
