// Polls the server's load, and plots it.

import { getJson } from "./api.js";
import { byId, sleep } from "./dom.js";
import { Unauthorized } from "./errors.js";
import { compact, Plot } from "./plot.js";

const INTERVAL_MS = 1000;
const LATE_MS = 3000;
const LOST_MS = 20_000;
const plots = ["Output", "Prompts", "Queue", "KV cache"].map((title) => new Plot(title));
const [output, prompts, queue, cache] = plots;
const whole = (value) => Math.round(value).toLocaleString("en");

let last = null; // the report before, unless there has been a gap since

byId("plots").append(...plots.map((plot) => plot.view));

/** Hands on each report, or words for the lack of one. Ends when the server asks for a key. */
export async function watchLoad(onReport, onTrouble) {
  for (;;) {
    const since = performance.now();
    const watchdog = setInterval(() => {
      if (performance.now() - since < LATE_MS) return;
      leaveGap();
      onTrouble("The server has stopped answering. It may be frozen, or still starting.");
    }, INTERVAL_MS);
    const load = await getJson("page/load", null, AbortSignal.timeout(LOST_MS)).catch((error) => error);
    clearInterval(watchdog);
    if (load instanceof Error) {
      leaveGap();
      if (load instanceof Unauthorized) return;
      if (performance.now() - since < LOST_MS) onTrouble("The server does not answer.");
    } else {
      show(load);
      onReport(load);
    }
    for (await sleep(INTERVAL_MS); document.hidden; await sleep(INTERVAL_MS)) leaveGap();
  }
}

function leaveGap() {
  last = null;
  for (const plot of plots) plot.leaveGap();
}

function show(load) {
  const { time, started, running, waiting, cache_used: used, cache_size: size } = load;
  if (last && last.started !== started) leaveGap();
  const rate = (name) => {
    const perSecond = (load[name] - last[name]) / (time - last.time);
    return [perSecond, `${whole(perSecond)} tok/s`];
  };
  if (last) {
    output.add(rate("output_tokens"));
    prompts.add(rate("prompt_tokens"));
  }
  queue.add([running, `${whole(running)} running`], [waiting, `${whole(waiting)} waiting`]);
  cache.add([used, `${compact(used)} of ${compact(size)} tok`]);
  last = load;
}
