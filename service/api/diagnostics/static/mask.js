import { card, count, element, figures, legend, note, shape } from "./parts.js";
import { diagnose, integers, onSubmit } from "./server.js";

const KINDS = { skipped: "var(--idle)", partial: "var(--warm)", full: "var(--accent)" };

const FIELDS = {
  causal: () => ({}),
  bidirectional: ({ spans }) => {
    const edges = integers(spans.replaceAll(/[-–]/g, " "), "Spans");
    return { spans: edges.flatMap((_, i) => (i % 2 ? [] : [edges.slice(i, i + 2)])) };
  },
  documents: ({ starts }) => ({ starts: integers(starts, "Starts") }),
  window: ({ size, sinks }) => ({ size: Number(size), sinks: Number(sinks) }),
  rows: ({ start, end }) => ({ start: integers(start, "Start"), end: integers(end, "End") }),
};

function tileMap({ tiles, q_tile, kv_tile }, queries, keys) {
  const gap = Math.min(q_tile, kv_tile) / 16;
  const outlines = ["", "", ""];
  tiles.map.forEach((row, i) =>
    row.forEach((kind, j) => {
      const [width, height] = [Math.min(kv_tile, keys - j * kv_tile), Math.min(q_tile, queries - i * q_tile)];
      const [w, h] = [width, height].map((side) => Math.max(side - gap, side / 2));
      outlines[kind] += `M${j * kv_tile} ${i * q_tile}h${w}v${h}h${-w}z`;
    }),
  );
  const paths = Object.values(KINDS).map((fill, kind) => shape("path", { d: outlines[kind], fill }));
  const label = `${tiles.skipped} skipped, ${tiles.partial} partial and ${tiles.full} full tiles`;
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

function vectors({ start, end, bytes }, queries) {
  const shown = (values) => values.slice(0, 12).join(" ") + (values.length > 12 ? " …" : "");
  return card(
    "The two vectors: the rows that see each key",
    chart([[start, KINDS.partial], [end, KINDS.full]], [0, queries], "key", "Each key's first and last query row"),
    legend({ [`start: ${shown(start)}`]: KINDS.partial, [`end: ${shown(end)}`]: KINDS.full }),
    note(`${count(bytes.two_vec)} bytes, against ${count(bytes.four_vec)} as four vectors and ${count(bytes.dense)} dense.`),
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

async function explore(values, _, box) {
  const [queries, keys, q_tile, kv_tile] = [values.queries, values.keys, values.q_tile, values.kv_tile].map(Number);
  const mask = { type: values.type, ...FIELDS[values.type](values) };
  const report = await diagnose("mask", { q_lens: [queries], kv_lens: [keys], mask, q_tile, kv_tile });
  const { clamped, unclamped } = report.key_columns;
  const counts = Object.entries(KINDS).map(([kind, colour]) => [`${count(report.tiles[kind])} ${kind}`, colour]);
  const map = card("Tiles: queries down, keys across", tileMap(report, queries, keys), legend(Object.fromEntries(counts)));
  box.replaceChildren(
    figures({
      "Key columns loaded": count(clamped),
      "Without the clamp": count(unclamped),
      "Work saved": `${Math.round(100 - (100 * clamped) / unclamped)}%`,
      "Mask size": `${count(report.bytes.two_vec)} bytes`,
    }),
    element("div", { className: "pair" }, map, element("div", {}, vectors(report, queries), loads(report, keys))),
  );
}

export const maskForm = onSubmit("mask", explore, { live: true });

function showFields() {
  for (const label of maskForm.querySelectorAll("[data-mask]")) label.hidden = label.dataset.mask !== maskForm.elements.type.value;
}

// The rows example has its own sizes, and the other examples share theirs.
const sizesPutAside = { queries: 8, keys: 8, q_tile: 2, kv_tile: 2 };
let showingRows = false;
maskForm.elements.type.addEventListener("change", ({ target }) => {
  if (showingRows !== (target.value === "rows")) {
    showingRows = !showingRows;
    for (const [name, value] of Object.entries(sizesPutAside)) {
      [sizesPutAside[name], maskForm.elements[name].value] = [maskForm.elements[name].value, value];
    }
  }
  showFields();
});
showFields();
