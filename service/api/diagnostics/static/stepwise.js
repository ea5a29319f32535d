// Work on the kernels with a request for each, so that rows appear as they come and Stop keeps them.

import { element } from "../../static/shared/elements.js";
import { diagnose } from "./diagnose.js";
import { card, warning } from "./parts.js";

const box = document.querySelector("#progress");

// `ask(kernel, reports)` gives a kernel's report, and `summary(reports, finished)` pictures those so far.
// An earlier result stays until there is something to put in its place.
export async function stepwise(doing, target, { signal, show }, ask, summary) {
  const kernels = target.kernels ?? (await diagnose("kernels", undefined, signal)).kernels.map(({ name }) => name);
  const reports = [];
  try {
    for (const [done, kernel] of kernels.entries()) {
      const progress = element("progress", { max: kernels.length, value: done, ariaLabel: doing });
      box.replaceChildren(card(`${doing} ${kernel}, ${done + 1} of ${kernels.length}`, progress));
      reports.push(await ask(kernel, reports));
      show(...summary(reports, reports.length === kernels.length));
    }
  } finally {
    box.replaceChildren();
    if (reports.length < kernels.length && (reports.length || signal.aborted)) {
      show(warning(`Stopped after ${reports.length} of ${kernels.length} kernels.`), ...(reports.length ? summary(reports, false) : []));
    }
  }
}
