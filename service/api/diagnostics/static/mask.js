import { element, shape } from "../../static/shared/elements.js";
import { diagnose } from "./diagnose.js";
import { card, count, figures, legend, note, percent } from "./parts.js";
import * as typed from "./typed.js";
import { view } from "./view.js";

const KINDS = { skipped: "var(--idle)", partial: "var(--warm)", full: "var(--accent)" };
// A name and a colour for each kind of tile. The first three are in the order of their numbers in the report.
const TILES = [...Object.entries(KINDS), ["visited, but hidden by the bias", "var(--soft)"]];
const [PARTIAL, HIDDEN] = [1, 3];

const MASKS = {
  causal: () => ({}),
  bidirectional: ({ spans }, keys) => ({ spans: typed.spans(spans, keys) }),
  documents: ({ starts }, keys) => ({ starts: typed.integers(starts, keys) }),
  window: ({ size, sinks }) => ({ size: typed.integer(size), sinks: typed.integer(sinks) }),
  rows: ({ start, end }, keys) => ({ start: perKey(start, keys), end: perKey(end, keys) }),
  dense: ({ visible }, keys) => ({ visible: square(visible, keys) }),
};

function checkCovers(field, what, values, keys) {
  if (values.length === keys) return values;
  throw typed.mistake(field, `needs ${what} for each key. It has ${count(values.length)}, and Keys is ${count(keys)}.`);
}

const perKey = (field, keys) => checkCovers(field, "an entry", typed.integers(field, keys), keys);

function square(field, keys) {
  const rows = checkCovers(field, "a row", typed.bitRows(field), keys);
  return rows.map((row, index) => checkCovers(field, `an entry in row ${index + 1}`, row, keys));
}

// The kernel classes a tile by the two vectors alone. The picture also shows what a bias hides.
function drawnKinds({ map, partly_hidden, hidden }) {
  const drawn = structuredClone(map);
  for (const [i, j] of partly_hidden) drawn[i][j] = PARTIAL;
  for (const [i, j] of hidden) drawn[i][j] = HIDDEN;
  return drawn;
}

function tileCounts(drawn) {
  const kinds = drawn.flat();
  const counted = TILES.map(([name, colour], kind) => [kinds.filter((one) => one === kind).length, name, colour]);
  const shown = counted.filter(([tiles], kind) => tiles || kind !== HIDDEN);
  return Object.fromEntries(shown.map(([tiles, name, colour]) => [`${count(tiles)} ${name}`, colour]));
}

function tileMap(drawn, { q_tile, kv_tile }, queries, keys) {
  const gap = Math.min(q_tile, kv_tile) / 16;
  const outlines = TILES.map(() => "");
  drawn.forEach((row, i) =>
    row.forEach((kind, j) => {
      const [width, height] = [Math.min(kv_tile, keys - j * kv_tile), Math.min(q_tile, queries - i * q_tile)];
      const [w, h] = [width, height].map((side) => Math.max(side - gap, side / 2));
      outlines[kind] += `M${j * kv_tile} ${i * q_tile}h${w}v${h}h${-w}z`;
    }),
  );
  const paths = TILES.map(([, fill], kind) => shape("path", { d: outlines[kind], fill }));
  const label = `Tiles: ${Object.keys(tileCounts(drawn)).join("; ")}`;
  // A few queries over many keys would otherwise be a hairline.
  const [width, height] = [keys, Math.max(queries, keys / 12)];
  const stretched = shape("g", { transform: `scale(1 ${height / queries})` }, ...paths);
  return shape("svg", { class: "tiles", viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": label }, stretched);
}

// Steps for each of `series`, on an axis that runs from `top` down to `bottom`.
function chart(series, [top, bottom], xLabel, label) {
  const [left, width, height] = [44, 416, 130];
  const y = (value) => 8 + (height * (value - top)) / (bottom - top);
  const steps = (values) =>
    values.map((value, i) => `${i ? "V" : `M${left} `}${y(value)}h${width / values.length}`).join("");
  const text = (x, y, anchor, words) => shape("text", { x, y, "text-anchor": anchor }, words);
  return shape(
    "svg",
    { class: "chart", viewBox: "0 0 468 160", role: "img", "aria-label": label },
    shape("rect", { x: left, y: 8, width, height, fill: "none", stroke: "var(--line)" }),
    ...series.map(([values, stroke]) => shape("path", { d: steps(values), stroke, fill: "none", "stroke-width": 2 })),
    text(left - 6, 14, "end", count(top)),
    text(left - 6, height + 10, "end", count(bottom)),
    text(left, 154, "start", "0"),
    text(left + width / 2, 154, "middle", xLabel),
    text(left + width, 154, "end", count(series[0][0].length)),
  );
}

function vectors({ start, end, bytes, needs_bias }, queries) {
  const shown = (values) => values.slice(0, 12).join(" ") + (values.length > 12 ? " …" : "");
  return card(
    "The two vectors: the rows that see each key",
    chart([[start, KINDS.partial], [end, KINDS.full]], [0, queries], "key", "Each key's first and last query row"),
    legend({ [`start: ${shown(start)}`]: KINDS.partial, [`end: ${shown(end)}`]: KINDS.full }),
    note(`${count(bytes.two_vec)} bytes, against ${count(bytes.four_vec)} as four vectors and ${count(bytes.dense)} dense.`),
    needs_bias ? note("Two vectors can only enclose this mask, so a bias on the scores hides the rest.") : "",
  );
}

function loads({ key_columns: { per_query_tile: clamped } }, keys) {
  const series = [[clamped.map(() => keys), "var(--soft)"], [clamped, KINDS.full]];
  return card(
    "Key columns that each query tile loads",
    chart(series, [keys, 0], "query tile", `Key columns: ${clamped.slice(0, 32).join(", ")}`),
    legend({ "with the clamp and skipping": KINDS.full, without: "var(--soft)" }),
  );
}

async function explore({ fields, show }) {
  const [queries, keys, q_tile, kv_tile] = [fields.q_lens, fields.kv_lens, fields.q_tile, fields.kv_tile].map(typed.integer);
  const mask = { type: fields.type.value, ...MASKS[fields.type.value](fields, keys) };
  const report = await diagnose("mask", { q_lens: [queries], kv_lens: [keys], mask, q_tile, kv_tile });
  const { clamped, unclamped } = report.key_columns;
  const drawn = drawnKinds(report.tiles);
  const map = card("Tiles: queries down, keys across", tileMap(drawn, report, queries, keys), legend(tileCounts(drawn)));
  show(
    figures({
      "Key columns loaded": count(clamped),
      "Without the clamp": count(unclamped),
      "Work saved": percent(1 - clamped / unclamped),
      "Mask size": `${count(report.bytes.two_vec)} bytes${report.needs_bias ? " and a bias" : ""}`,
    }),
    element("div", { className: "pair" }, map, element("div", {}, vectors(report, queries), loads(report, keys))),
  );
}

export const maskForm = view("mask", explore, { live: true });

function showFields() {
  for (const part of maskForm.querySelectorAll("[data-mask]")) part.hidden = part.dataset.mask !== maskForm.elements.type.value;
}

// The masks that are written out key by key have small examples, with sizes of their own.
const sizesPutAside = { q_lens: 8, kv_lens: 8, q_tile: 2, kv_tile: 2 };
let writtenOut = false;
maskForm.elements.type.addEventListener("change", ({ target }) => {
  if (writtenOut !== ["rows", "dense"].includes(target.value)) {
    writtenOut = !writtenOut;
    for (const [name, value] of Object.entries(sizesPutAside)) {
      [sizesPutAside[name], maskForm.elements[name].value] = [maskForm.elements[name].value, value];
    }
  }
  showFields();
});
showFields();
