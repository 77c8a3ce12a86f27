// For a pooling model: ranks a few documents against a query.

import { getJson } from "./api.js";
import { byId, element, onSubmit, say } from "./dom.js";

export function startRanking() {
  onSubmit(byId("pooling"), async () => {
    const documents = byId("documents").value.split("\n").filter((line) => line.trim());
    say(byId("ranking-error"), null);
    try {
      const request = { model: byId("base-model").value || null, query: byId("query").value, documents };
      const { results } = await getJson("rerank", request);
      byId("ranking").replaceChildren(...results.map(rowOf));
    } catch (error) {
      byId("ranking").replaceChildren();
      say(byId("ranking-error"), error.message);
    }
  });
}

function rowOf({ relevance_score: score, document: { text } }) {
  return element(
    "li",
    {},
    element("span", { className: "score" }, score.toFixed(3)),
    element("span", { className: "text", dir: "auto" }, text),
  );
}
