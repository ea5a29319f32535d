import { card, element, legend, note, scrolling } from "./parts.js";
import { diagnose, onSubmit } from "./server.js";

const MOVES = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };

// Most weights are small, so the shade follows the square root.
const shade = (weight) => `color-mix(in srgb, var(--accent) ${100 * Math.sqrt(weight)}%, transparent)`;
const visible = (token) => token.replaceAll("\n", "↵").replace(/^ /, "·");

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

function heatMap(tokens, weights, room, readout) {
  const cell = Math.max(14, Math.min(30, Math.floor(room / tokens.length)));
  const cursor = element("div", { className: "cursor" });
  const map = element("div", { className: "map", tabIndex: 0, role: "application", ariaLabel: "Attention weights" });
  map.append(paint(weights), cursor);
  map.style.width = map.style.height = `${cell * tokens.length}px`;
  let [query, key] = [0, 0];
  function moveTo(...place) {
    [query, key] = place.map((index) => Math.max(0, Math.min(tokens.length - 1, Math.floor(index))));
    [cursor.style.top, cursor.style.left] = [`${cell * query}px`, `${cell * key}px`];
    const [from, to] = [query, key].map((index) => `${index} ${JSON.stringify(tokens[index])}`);
    readout.textContent = `Query ${from} gives ${weights[query][key]?.toFixed(4) ?? "NaN"} to key ${to}.`;
  }
  map.addEventListener("pointermove", (event) => moveTo(event.offsetY / cell, event.offsetX / cell));
  map.addEventListener("keydown", (event) => {
    if (!(event.key in MOVES)) return;
    event.preventDefault();
    moveTo(query + MOVES[event.key][0], key + MOVES[event.key][1]);
    cursor.scrollIntoView({ block: "nearest", inline: "nearest" });
  });
  moveTo(tokens.length - 1, weights.at(-1).indexOf(Math.max(...weights.at(-1))));
  const labels = (className) => element("div", { className }, ...tokens.map((token) => element("span", {}, visible(token))));
  const grid = element("div", { className: "heat" }, labels("columns"), labels("rows"), map);
  grid.style.setProperty("--cell", `${cell}px`);
  return grid;
}

async function show(values, _, box) {
  const [layer, head] = [Number(values.layer), Number(values.head)];
  const { tokens, weights } = await diagnose("attention", { prompt: values.prompt, layer, heads: [head] });
  const readout = Object.assign(note(""), { id: "weight", role: "status" });
  const map = heatMap(tokens, weights[0], Math.min(box.clientWidth - 130, 560), readout);
  const shades = legend({ "weight 1": shade(1), "a quarter": shade(0.25), "1 in 25": shade(0.04) });
  box.replaceChildren(card(`Layer ${layer}, head ${head}`, scrolling(map), shades, readout));
}

export const attentionForm = onSubmit("attention", show, { live: true });
