// Timing the kernels. The first one's report has the ceilings, which serve for the whole run.

import { diagnose } from "./diagnose.js";
import { bar, card, count, figures, milliseconds, note, percent, table, warning } from "./parts.js";
import { NAMES, where } from "./report.js";
import { stepwise } from "./stepwise.js";
import * as typed from "./typed.js";

const MOST_QUERIES = 4096;
const MOST_KEYS = 65536;
const NOISY = 0.25; // a share of a bare loop's best time
const HOW_TO_READ =
  "A share is the row's rate over its ceiling, in the ceiling's unit. Small data stays in the caches, so its ceiling is above main memory's.";
const CEILING_UNITS = { memory: "GB/s", arithmetic: "GFLOP/s" };

const COLUMNS = {
  "Share of the ceiling": ({ ceiling_share: share }) => (share > 1 ? bar(0, "unsure") : bar(share, percent(share))),
  ...NAMES,
  "#ms": (row) => milliseconds(row.seconds),
  "#GB/s": (row) => row.gb_per_s.toFixed(1),
  "#GFLOP/s": (row) => (row.gflop_per_s ? row.gflop_per_s.toFixed(1) : ""),
  "#Ceiling": (row) => `${row.ceiling_rate.toFixed(1)} ${CEILING_UNITS[row.ceiling]}`,
  "#× torch": (row) => row.torch_ratio.toFixed(2),
};

function noiseWarning(rows, noise) {
  const beating = rows.filter((row) => row.ceiling_share > 1).length;
  const signs = [
    noise > NOISY && `The same bare loop varied by up to ${percent(noise)}.`,
    beating && `${beating} of ${rows.length} cases beat the ceiling as measured, so their share is unsure.`,
  ].filter(Boolean);
  return signs.length ? warning(`This run was noisy. ${signs.join(" ")} Time it again when the machine is idle.`) : "";
}

function summary(reports) {
  const rows = reports.flatMap((report) => report.results).sort((a, b) => a.ceiling_share - b.ceiling_share);
  const [furthest] = rows;
  const [report] = reports;
  return [
    noiseWarning(rows, report.ceilings.noise),
    figures({
      "Furthest from the ceiling": `${furthest.kernel} (${furthest.case})`,
      "Main memory": `${count(Math.round(report.ceilings.gb_per_s))} GB/s`,
      "Arithmetic ceiling": `${count(Math.round(report.ceilings.gflop_per_s))} GFLOP/s`,
    }),
    card(`Queries ${report.q_lens.join(", ")} over keys ${report.kv_lens.join(", ")}`, table(rows, COLUMNS), note(HOW_TO_READ), where(report)),
  ];
}

// A backend of the user's own is timed as the cpu one is.
export function showDefaultLengths({ backend, q_lens, kv_lens }, facts) {
  const lengths = facts.default_lengths[backend.value || facts.backend] ?? facts.default_lengths.cpu;
  q_lens.placeholder = lengths.map(([queries]) => queries).join(", ");
  kv_lens.placeholder = lengths.map(([, keys]) => keys).join(", ");
}

// A field left blank means what it shows in grey, as far as the other field allows.
function batchOf({ q_lens, kv_lens }) {
  const [queries, keys] = [typed.integers(q_lens, MOST_QUERIES), typed.integers(kv_lens, MOST_KEYS)];
  if (!queries.length && !keys.length) return {};
  const grey = (field, index) => {
    const lengths = field.placeholder.split(",").map(Number);
    return lengths[index % lengths.length];
  };
  return {
    q_lens: queries.length ? queries : keys.map((length, index) => Math.min(length, grey(q_lens, index))),
    kv_lens: keys.length ? keys : queries.map((length, index) => Math.max(length, grey(kv_lens, index))),
  };
}

export function benchmark(target, run) {
  const body = { ...target, ...batchOf(run.fields) };
  const ask = (kernel, [first]) => diagnose("benchmark", { ...body, kernels: [kernel], ceilings: first?.ceilings }, run.signal);
  return stepwise("Timing", target, run, ask, summary);
}
