// Timing the kernels. The first one's report has the ceilings, which serve for the whole run.

import { bar, card, count, figures, milliseconds, percent, table, warning } from "./parts.js";
import { NAMES, where } from "./report.js";
import { diagnose } from "./server.js";
import { stepwise } from "./stepwise.js";
import * as typed from "./typed.js";

const MOST_QUERIES = 4096;
const MOST_KEYS = 65536;
const NOISY = 0.25; // a share of a bare loop's best time

const COLUMNS = {
  "Share of the ceiling": ({ ceiling_share: share }) => (share > 1 ? bar(0, "unsure") : bar(share, percent(share))),
  ...NAMES,
  "#ms": (row) => milliseconds(row.seconds),
  "#GB/s": (row) => row.gb_per_s.toFixed(1),
  "#GFLOP/s": (row) => (row.gflop_per_s ? row.gflop_per_s.toFixed(1) : ""),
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
      "Memory ceiling": `${count(Math.round(report.ceilings.gb_per_s))} GB/s`,
      "Arithmetic ceiling": `${count(Math.round(report.ceilings.gflop_per_s))} GFLOP/s`,
    }),
    card(`Queries ${report.q_lens.join(", ")} over keys ${report.kv_lens.join(", ")}`, table(rows, COLUMNS), where(report)),
  ];
}

// A field left blank means what it shows in grey, as far as the other field allows.
function batchOf({ q_lens, kv_lens }) {
  const [queries, keys] = [typed.integers(q_lens, MOST_QUERIES), typed.integers(kv_lens, MOST_KEYS)];
  if (!queries.length && !keys.length) return {};
  return {
    q_lens: queries.length ? queries : keys.map((length) => Math.min(length, Number(q_lens.placeholder))),
    kv_lens: keys.length ? keys : queries.map((length) => Math.max(length, Number(kv_lens.placeholder))),
  };
}

export function benchmark(target, run) {
  const body = { ...target, ...batchOf(run.fields) };
  const ask = (kernel, [first]) => diagnose("benchmark", { ...body, kernels: [kernel], ceilings: first?.ceilings }, run.signal);
  return stepwise("Timing", target, run, ask, summary);
}
