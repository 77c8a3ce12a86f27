// Polls the server's load, and plots it.

import { getJson } from "./api.js";
import { byId } from "./dom.js";
import { compact, Plot } from "./plot.js";

const INTERVAL_MS = 1000;
const plots = ["Output", "Prompts", "Queue", "KV cache"].map((title) => new Plot(title));
const [output, prompts, queue, cache] = plots;
const whole = (value) => Math.round(value).toLocaleString("en");

byId("plots").append(...plots.map((plot) => plot.view));

/** Ends only by throwing, when a request fails. */
export async function watchLoad() {
  for (let last; ; ) {
    const load = await getJson("page/load");
    show(load, last ?? load);
    last = load;
    do await new Promise((resolve) => setTimeout(resolve, INTERVAL_MS));
    while (document.hidden);
  }
}

function show(load, last) {
  const { time, running, waiting, cache_used: used, cache_size: size } = load;
  const rate = (name) => {
    const perSecond = Math.max(0, (load[name] - last[name]) / (time - last.time) || 0);
    return [perSecond, `${whole(perSecond)} tok/s`];
  };
  output.add(time, rate("output_tokens"));
  prompts.add(time, rate("prompt_tokens"));
  queue.add(time, [running, `${whole(running)} running`], [waiting, `${whole(waiting)} waiting`]);
  cache.add(time, [used, `${compact(used)} of ${compact(size)} tok`]);
}
