// Pieces of the page: figures, cards, legends and tables.

import { element } from "../../static/shared/elements.js";

export const count = (value) => value.toLocaleString("en");
export const small = (value) => (value === null ? "–" : value ? value.toExponential(1) : "0");
export const milliseconds = (seconds) => (1000 * seconds).toFixed(seconds < 0.01 ? 3 : 1);
export const percent = (share) => `${Math.round(100 * share)}%`;
export const code = (text) => element("code", {}, text);
export const note = (text) => element("p", { className: "note" }, text);
export const warning = (text) => element("p", { className: "warning" }, text);
export const verdict = (good, text) => element("span", { className: good ? "good" : "bad" }, text);
export const card = (title, ...children) => element("div", { className: "card" }, element("h3", {}, title), ...children);
export const scrolling = (child) => element("div", { className: "scroll", tabIndex: 0 }, child);

export function terms(byLabel) {
  const entry = ([label, value]) => element("div", {}, element("dt", {}, label), element("dd", {}, value));
  return Object.entries(byLabel).map(entry);
}

export const figures = (byLabel) => element("dl", { className: "figures" }, ...terms(byLabel));

export function legend(byLabel) {
  const entry = ([label, colour]) => {
    const swatch = element("i");
    swatch.style.background = colour;
    return element("span", {}, swatch, label);
  };
  return element("p", { className: "legend" }, ...Object.entries(byLabel).map(entry));
}

export function bar(share, label) {
  const filled = element("span");
  filled.style.width = `${100 * Math.min(share, 1)}%`;
  return element("span", {}, element("span", { className: "bar" }, filled), label);
}

// `columns` maps a heading to a function of a row. A heading that starts with "#" is over numbers.
export function table(rows, columns) {
  const line = (tag, content) => {
    const cell = ([heading, read]) =>
      element(tag, { className: heading.startsWith("#") ? "number" : "" }, content(heading, read));
    return element("tr", {}, ...Object.entries(columns).map(cell));
  };
  const head = element("thead", {}, line("th", (heading) => heading.replace(/^#/, "")));
  const body = element("tbody", {}, ...rows.map((row) => line("td", (_, read) => read(row))));
  return scrolling(element("table", {}, head, body));
}
