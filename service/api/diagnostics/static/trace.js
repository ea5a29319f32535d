import { diagnose } from "./diagnose.js";
import { bar, card, code, count, figures, milliseconds, percent, small, table, verdict } from "./parts.js";
import * as typed from "./typed.js";
import { view } from "./view.js";

const nonFinite = ({ non_finite: found }) => (found ? verdict(false, `${found.value} at [${found.index.join(", ")}]`) : "");
const worst = (rows) => (rows.some((row) => row.max_abs_error === null) ? null : Math.max(...rows.map(relativeError)));
const relativeError = (row) => row.max_abs_error / (row.max_abs_value || 1);

view("trace", async ({ fields, signal, show }) => {
  const prompt = typed.text(fields.prompt);
  const { results, seconds_by_kernel, first_non_finite: fault } = await diagnose("trace", { prompt }, signal);
  const total = results.reduce((sum, row) => sum + row.seconds, 0);
  const byKernel = Object.entries(seconds_by_kernel).map(([kernel, seconds]) => {
    return { kernel, seconds, calls: results.filter((row) => row.kernel === kernel) };
  });
  const summary = {
    Kernel: (row) => code(row.kernel),
    "Share of the time": (row) => bar(row.seconds / total, percent(row.seconds / total)),
    "#ms": (row) => milliseconds(row.seconds),
    "#Calls": (row) => row.calls.length,
    "#Worst error, over the largest value": (row) => small(worst(row.calls)),
  };
  const detail = {
    "#Layer": (row) => row.layer ?? "",
    Kernel: summary.Kernel,
    "#ms": summary["#ms"],
    "#Error": (row) => small(row.max_abs_error),
    "#Largest value": (row) => small(row.max_abs_value),
    ...(fault && { "Not finite": nonFinite }),
  };
  const place = fault && (fault.layer === null ? fault.kernel : `layer ${fault.layer}, ${fault.kernel}`);
  show(
    figures({
      "Time in kernels": `${milliseconds(total)} ms`,
      "Kernel calls": count(results.length),
      "First NaN or infinity": verdict(!fault, place ?? "none"),
    }),
    card("By kernel", table(byKernel, summary)),
    card("Every call, in order", table(results, detail)),
  );
});
