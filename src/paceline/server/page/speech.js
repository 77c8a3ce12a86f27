// For a speech model: writes down a recording.

import { getText, streamJson } from "./api.js";
import { byId, copyButton, onSubmit, RunButtons, say } from "./dom.js";
import { report } from "./errors.js";
import { served } from "./served.js";

const WORDING = { labels: { file: "Recording", language: "Language code", prompt: "Spellings" } };
const [form, transcript, progress, problem] = ["speech", "transcript", "speech-progress", "speech-error"].map(byId);
const fields = form.elements;
const buttons = new RunButtons(byId("transcribe"), byId("stop-transcribing"));

export function startSpeech() {
  onSubmit(form, transcribe);
  byId("transcript-tools").append(copyButton("Copy transcript", () => transcript.textContent));
}

export function takeRecording(files) {
  if (files.length > 1) return report(problem, new Error("Give one recording at a time."));
  const chosen = new DataTransfer();
  chosen.items.add(files[0]);
  fields.file.files = chosen.files;
  report(problem, null);
}

async function transcribe() {
  if (buttons.isRunning) return;
  const [body, signal] = [new FormData(form), buttons.start()];
  const path = `v1/audio/${byId("speech-task").value}`;
  let written = false; // the last transcript stays until this one has words to take its place
  const write = (text) => {
    if (!written) transcript.replaceChildren();
    written = true;
    transcript.append(text);
    byId("transcript-box").hidden = false;
  };
  body.set("model", served.names[0]);
  report(problem, null);
  say(progress, "Transcribing…");
  try {
    if (body.get("response_format") === "text") {
      body.set("stream", true);
      for await (const { delta } of streamJson(path, body, signal)) write(delta ?? "");
    } else write(await getText(path, body, signal));
    say(progress, transcript.textContent.trim() ? `Finished ${body.get("file").name}.` : "No speech was heard.");
  } catch (error) {
    say(progress, signal.aborted ? "Stopped" : written ? "Cut short: the transcript is not whole." : null);
    if (!signal.aborted) report(problem, error, WORDING);
  }
  buttons.end();
}
