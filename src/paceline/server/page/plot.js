// A small line plot of the last minute.

import { element, svgElement } from "./dom.js";

const SPAN_S = 60;

export const compact = new Intl.NumberFormat("en", { notation: "compact" }).format;

export class Plot {
  #peak = element("span");
  #reading = element("p", { className: "reading" });
  #canvas = svgElement("svg", {
    viewBox: `${-SPAN_S} -1 ${SPAN_S} 1`, // seconds before now, and minus the share of the peak
    preserveAspectRatio: "none",
    "aria-hidden": true,
  });
  #runs = [[]]; // of {time, values}, with a gap between each two

  constructor(title) {
    const caption = element("figcaption", {}, element("span", {}, title), this.#peak);
    this.view = element("figure", { className: "plot" }, caption, this.#reading, this.#canvas);
  }

  /** Takes [value, words for it] for each series. */
  add(...series) {
    const now = performance.now() / 1000;
    this.#runs.at(-1).push({ time: now, values: series.map(([value]) => value) });
    this.#reading.replaceChildren(
      ...series.flatMap(([, words], index) => [element("span", { className: `series-${index}` }, words), " "]),
    );
    this.#draw(now);
  }

  /** Nothing is known of this moment. What is known moves on to the left. */
  leaveGap() {
    if (this.#runs.at(-1).length) this.#runs.push([]);
    this.#reading.replaceChildren(element("span", { className: "hint" }, "No reading"));
    this.#draw(performance.now() / 1000);
  }

  #draw(now) {
    const recent = this.#runs.map((run) => run.filter(({ time }) => time >= now - SPAN_S));
    this.#runs = recent.filter((run, index) => run.length || index === recent.length - 1);
    const peak = Math.max(0, ...recent.flat().flatMap((point) => point.values));
    this.#peak.textContent = peak ? `peak ${compact(Math.ceil(peak))}` : "";
    const traces = recent.flatMap((run) => run[0]?.values.map((_, index) => traceOf(run, index, now, peak || 1)) ?? []);
    this.#canvas.replaceChildren(...traces.reverse());
  }
}

function traceOf(run, index, now, peak) {
  const line = run.map(({ time, values }) => `${time - now},${-values[index] / peak}`).join(" ");
  return svgElement(
    "g",
    { class: `series-${index}` },
    svgElement("polygon", { points: `${run[0].time - now},0 ${line} ${run.at(-1).time - now},0` }),
    svgElement("polyline", { points: line }),
  );
}
