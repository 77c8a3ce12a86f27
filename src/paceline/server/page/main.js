// Asks the server what it runs, and shows the parts of the page that suit it.

import { getJson, hasKey, setKey, Unauthorized } from "./api.js";
import { startChat } from "./chat.js";
import { byId, element, onSubmit, say } from "./dom.js";
import { watchLoad } from "./load.js";
import { startRanking } from "./ranking.js";
import { fitSettings } from "./settings.js";

const RETRY_MS = 2000;
const MODES = ["chat", "pooling", "speech", "no-template", "no-tokenizer"];

async function connect() {
  try {
    const name = await offerModels();
    showModel(await getJson(`page/model?model=${encodeURIComponent(name)}`));
    await watchLoad(); // until the server goes away; it may come back with another model or key
  } catch (error) {
    if (error instanceof Unauthorized) return askForKey();
    say(byId("status"), error.message);
    setTimeout(connect, RETRY_MS);
  }
}

/** Where models come and go, the page's address names the one that it shows. Returns its name. */
async function offerModels() {
  const cards = (await getJson("v1/models")).data.filter((card) => card.state && !card.parent);
  const asked = new URLSearchParams(location.search).get("model");
  const chosen = cards.find((card) => card.id === asked) ?? cards[0];
  const picker = byId("base-model");
  if (cards.map(({ id }) => id).join() !== [...picker.options].map(({ value }) => value).join()) {
    picker.replaceChildren(
      ...cards.map((card) => element("option", { value: card.id, selected: card === chosen }, card.id)),
    );
  }
  picker.hidden = cards.length < 2;
  if (chosen && chosen.state !== "loaded") say(byId("status"), `Loading ${chosen.id}…`);
  return chosen?.id ?? "";
}

function showModel(model) {
  const context = `context of ${model.max_model_len.toLocaleString("en")} tokens`;
  say(byId("status"), null);
  document.title = `${model.names[0]} · paceline`;
  byId("served").textContent = `${model.names[0]} · ${context} · on ${model.device}`;
  byId("embeds").hidden = !model.embeds;
  fitSettings(model);
  showOnly(model.mode);
  byId("toggle-panel").textContent = model.mode === "chat" ? "Settings" : "Load";
  if (document.activeElement === document.body || document.activeElement.closest("#sign-in")) {
    byId("message").focus();
  }
}

function askForKey() {
  say(byId("status"), null);
  showOnly("sign-in");
  showPanel(false);
  byId("key-error").hidden = !hasKey();
  byId("key").select();
}

function showOnly(view) {
  for (const id of [...MODES, "sign-in"]) byId(id).hidden = id !== view;
  for (const id of ["settings", "new-chat"]) byId(id).hidden = view !== "chat";
  for (const id of ["panel", "toggle-panel"]) byId(id).hidden = view === "sign-in";
}

/** Only a narrow window ever hides it. */
function showPanel(isShown) {
  document.body.classList.toggle("shows-panel", isShown);
  byId("toggle-panel").setAttribute("aria-expanded", isShown);
}

onSubmit(byId("sign-in"), () => {
  setKey(byId("key").value);
  byId("sign-in").hidden = true; // so that it cannot start a second round of polling
  connect();
});
byId("base-model").onchange = ({ target }) => {
  location.search = new URLSearchParams({ model: target.value });
};
byId("toggle-panel").onclick = () => showPanel(!document.body.classList.contains("shows-panel"));
byId("new-chat").addEventListener("click", () => showPanel(false));
startChat();
startRanking();
connect();
