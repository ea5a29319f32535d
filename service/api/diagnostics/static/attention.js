import { element } from "../../static/shared/elements.js";
import { diagnose } from "./diagnose.js";
import { card, legend, scrolling } from "./parts.js";
import * as typed from "./typed.js";
import { view } from "./view.js";

const MOVES = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };
const SYMBOLS = { " ": "·", "\n": "↵", "\t": "→", "\r": "←" };
const UPRIGHT = /[\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}\p{sc=Hangul}\p{Emoji_Presentation}]/u; // never turned in a column
const CLEARANCE = 14; // pixels between a cell and its readout, so that a finger covers neither

// Most weights are small, so the shade follows the square root.
const shade = (weight) => `color-mix(in srgb, var(--accent) ${100 * Math.sqrt(weight)}%, transparent)`;
const clamp = (value, least, most) => Math.max(least, Math.min(most, value));
const codePoint = (character) => `U+${character.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}`;
// A character that leaves no ink is shown by a symbol, or else by its number.
export const visible = (token) => token.replace(/[\p{Cc}\p{Cf}\p{Z}]/gu, (character) => SYMBOLS[character] ?? codePoint(character));

function paint(weights) {
  const canvas = element("canvas", { width: weights.length, height: weights.length });
  const pen = canvas.getContext("2d");
  const style = getComputedStyle(document.body);
  const [ink, alarm] = ["--accent", "--bad"].map((name) => style.getPropertyValue(name));
  weights.forEach((row, query) =>
    row.forEach((weight, key) => {
      if (weight === 0) return;
      [pen.fillStyle, pen.globalAlpha] = weight === null ? [alarm, 1] : [ink, Math.min(1, Math.sqrt(weight))];
      pen.fillRect(key, query, 1, 1);
    }),
  );
  return canvas;
}

// Over the cell, or under it at the top of the window, and never past the sides of the readout's parent.
function placeBeside(readout, cell) {
  const frame = readout.parentElement.getBoundingClientRect();
  const { width, height } = readout.getBoundingClientRect();
  const over = cell.top - CLEARANCE - height;
  readout.style.top = `${(over >= 0 ? over : cell.bottom + CLEARANCE) - frame.top}px`;
  readout.style.left = `${clamp(cell.left - frame.left - width / 2, 0, frame.width - width)}px`;
}

function heatMap(tokens, weights, room) {
  const cell = clamp(Math.floor(room / tokens.length), 14, 30);
  const cursor = element("div", { className: "cursor" });
  const map = element("div", { className: "map", tabIndex: 0, role: "application", ariaLabel: "Attention weights" });
  map.append(paint(weights), cursor);
  map.style.width = map.style.height = `${cell * tokens.length}px`;
  const label = (token) => element("span", { className: UPRIGHT.test(token) ? "upright" : "" }, visible(token));
  const labels = (className) => element("div", { className }, ...tokens.map(label));
  const [rows, columns] = [labels("rows"), labels("columns")];
  const grid = element("div", { className: "heat" }, element("div", { className: "corner" }), columns, rows, map);
  grid.style.setProperty("--cell", `${cell}px`);
  const [pane, readout] = [scrolling(grid), element("p", { id: "weight", role: "status" })];

  let [query, key] = [0, 0];
  function moveTo(...place) {
    for (const one of grid.querySelectorAll(".current")) one.classList.remove("current");
    [query, key] = place.map((index) => clamp(Math.floor(index), 0, tokens.length - 1));
    for (const one of [rows.children[query], columns.children[key]]) one.classList.add("current");
    [cursor.style.top, cursor.style.left] = [`${cell * query}px`, `${cell * key}px`];
    const [from, to] = [query, key].map((index) => `${index} ${JSON.stringify(tokens[index])}`);
    readout.textContent = `Query ${from} gives ${weights[query][key]?.toFixed(4) ?? "NaN"}\nto key ${to}.`;
  }
  function follow() {
    const [at, frame] = [cursor, pane].map((part) => part.getBoundingClientRect());
    const [top, left] = [frame.top + columns.offsetHeight, frame.left + rows.offsetWidth];
    readout.hidden = at.bottom < top || at.top > frame.bottom || at.right < left || at.left > frame.right;
    placeBeside(readout, at);
  }
  function point({ clientX, clientY }) {
    const { top, left } = map.getBoundingClientRect();
    moveTo((clientY - top) / cell, (clientX - left) / cell);
    follow();
  }
  map.addEventListener("pointerdown", point);
  map.addEventListener("pointermove", point);
  map.addEventListener("focus", follow);
  pane.addEventListener("scroll", follow);
  map.addEventListener("keydown", (event) => {
    if (!(event.key in MOVES)) return;
    event.preventDefault();
    moveTo(query + MOVES[event.key][0], key + MOVES[event.key][1]);
    cursor.scrollIntoView({ block: "nearest", inline: "nearest" });
    follow();
  });
  moveTo(0, 0);
  return element("div", { className: "attention" }, pane, readout);
}

async function draw({ fields, show }) {
  const [prompt, layer, head] = [typed.text(fields.prompt), typed.integer(fields.layer), typed.integer(fields.heads)];
  const { labels: tokens, weights: [weights] } = await diagnose("attention", { prompt, layer, heads: [head] });
  const map = heatMap(tokens, weights, Math.min(document.body.clientWidth - 160, 560));
  const shades = { "weight 1": shade(1), "a quarter": shade(0.25), "1 in 25": shade(0.04) };
  const alarm = weights.some((row) => row.includes(null)) && { NaN: "var(--bad)" };
  show(card(`Layer ${layer}, head ${head}`, map, legend({ ...shades, ...alarm })));
}

export const attentionForm = view("attention", draw, { live: true });
