// For a pooling model: ranks a few documents against a query.

import { getJson } from "./api.js";
import { byId, element, onSubmit, say } from "./dom.js";
import { report } from "./errors.js";
import { served } from "./served.js";

const WORDING = { labels: { query: "Query", documents: "Documents" }, shorten: "Shorten the query or the document." };
const [ranking, progress, problem] = ["ranking", "ranking-progress", "ranking-error"].map(byId);

let running = null; // the open request's AbortController

export function startRanking() {
  byId("pooling").oninput = clearRanking;
  onSubmit(byId("pooling"), async () => {
    clearRanking();
    const { signal } = (running = new AbortController());
    const documents = byId("documents").value.split("\n").filter((line) => line.trim());
    say(progress, "Ranking…");
    try {
      if (!documents.length) throw new Error("“Documents” has none. Write one on each line.");
      const request = { model: served.names[0], query: byId("query").value, documents };
      const { results } = await getJson("rerank", request, signal);
      ranking.replaceChildren(...results.map(rowOf));
    } catch (error) {
      if (signal.aborted) return;
      report(problem, error, WORDING);
    }
    say(progress, null);
  });
}

/** Scores are never left standing under another query or another model. */
export function clearRanking() {
  running?.abort();
  ranking.replaceChildren();
  say(progress, null);
  report(problem, null);
}

function rowOf({ relevance_score: score, document: { text } }) {
  return element(
    "li",
    {},
    element("span", { className: "score" }, score.toFixed(3)),
    element("span", { className: "text", dir: "auto" }, text),
  );
}
