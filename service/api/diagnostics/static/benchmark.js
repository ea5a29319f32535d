// Timing the kernels, with a request for each, so that rows appear as they come and Stop keeps them.

import { bar, card, count, element, figures, milliseconds, percent, table, warning } from "./parts.js";
import { NAMES, where } from "./report.js";
import { diagnose } from "./server.js";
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
  if (!rows.length) return [];
  const most = (name) => Math.max(...reports.map((report) => report.ceilings[name]));
  const [furthest] = rows;
  const [report] = reports;
  return [
    noiseWarning(rows, most("noise")),
    figures({
      "Furthest from the ceiling": `${furthest.kernel} (${furthest.case})`,
      "Memory ceiling": `${count(Math.round(most("gb_per_s")))} GB/s`,
      "Arithmetic ceiling": `${count(Math.round(most("gflop_per_s")))} GFLOP/s`,
    }),
    card(`Queries ${report.q_lens.join(", ")} over keys ${report.kv_lens.join(", ")}`, table(rows, COLUMNS), where(report)),
  ];
}

function lengths(field, most) {
  const values = typed.integers(field, most);
  return values.length ? values : null;
}

export async function benchmark(target, { fields, signal, show }) {
  const batch = { q_lens: lengths(fields.q_lens, MOST_QUERIES), kv_lens: lengths(fields.kv_lens, MOST_KEYS) };
  const kernels = target.kernels ?? (await diagnose("kernels", undefined, signal)).kernels.map(({ name }) => name);
  const reports = [];
  try {
    for (const [done, kernel] of kernels.entries()) {
      const progress = element("progress", { max: kernels.length, value: done, ariaLabel: "Kernels timed" });
      show(card(`Timing ${kernel}, ${done + 1} of ${kernels.length}`, progress), ...summary(reports));
      reports.push(await diagnose("benchmark", { ...target, ...batch, kernels: [kernel] }, signal));
    }
  } finally {
    const unfinished = reports.length < kernels.length && (reports.length || signal.aborted);
    show(unfinished ? warning(`Stopped after ${reports.length} of ${kernels.length} kernels.`) : "", ...summary(reports));
  }
}
