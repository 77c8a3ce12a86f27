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
  #points = []; // {time, values}

  constructor(title) {
    const caption = element("figcaption", {}, element("span", {}, title), this.#peak);
    this.view = element("figure", { className: "plot" }, caption, this.#reading, this.#canvas);
  }

  /** Takes [value, words for it] for each series. */
  add(time, ...series) {
    this.#points = this.#points.filter((point) => point.time < time && point.time >= time - SPAN_S);
    this.#points.push({ time, values: series.map(([value]) => value) });
    const peak = Math.max(...this.#points.flatMap((point) => point.values));
    this.#peak.textContent = peak ? `peak ${compact(Math.ceil(peak))}` : "";
    this.#reading.replaceChildren(
      ...series.flatMap(([, words], index) => [element("span", { className: `series-${index}` }, words), " "]),
    );
    this.#canvas.replaceChildren(...series.map((_, index) => this.#trace(index, time, peak || 1)).reverse());
  }

  #trace(index, now, peak) {
    const line = this.#points.map(({ time, values }) => `${time - now},${-values[index] / peak}`).join(" ");
    return svgElement(
      "g",
      { class: `series-${index}` },
      svgElement("polygon", { points: `${this.#points[0].time - now},0 ${line} 0,0` }),
      svgElement("polyline", { points: line }),
    );
  }
}
