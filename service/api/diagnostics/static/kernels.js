import { benchmark } from "./benchmark.js";
import { bar, card, code, count, note, small, table, verdict } from "./parts.js";
import { NAMES, where } from "./report.js";
import { diagnose } from "./server.js";
import { view } from "./view.js";

const yesOrNo = (fact) => (fact ? "yes" : "no");

async function check(target, { signal, show }) {
  const report = await diagnose("check", target, signal);
  const wrong = report.results.filter((row) => !row.passed);
  const columns = {
    Result: (row) => verdict(row.passed, row.passed ? "ok" : "wrong"),
    ...NAMES,
    "#Error": (row) => small(row.max_abs_error),
    "#Tolerance": (row) => small(row.tolerance),
    ...(wrong.some((row) => row.problem) && { Problem: (row) => row.problem ?? "" }),
  };
  const title = wrong.length ? `${wrong.length} of ${report.results.length} cases are wrong` : `All ${report.results.length} cases agree with float64`;
  show(card(verdict(report.passed, title), table([...wrong, ...report.results.filter((row) => row.passed)], columns), where(report)));
}

async function compile({ shape }, { fields, signal, show }) {
  const report = await diagnose("compile", { shape, arch: Number(fields.arch.value) }, signal);
  const columns = {
    Kernel: NAMES.Kernel,
    "Shared memory": (row) => bar(row.shared_memory / row.shared_memory_limit, `${(row.shared_memory / 1024).toFixed(1)} KiB`),
    "#Registers": (row) => row.registers,
    "#Spilled bytes": (row) => (row.spills ? verdict(false, row.spills) : 0),
    "Tensor cores": (row) => yesOrNo(row.tensor_cores),
    Pipelined: (row) => yesOrNo(row.pipelined),
  };
  show(card(`Compiled for ${report.device}, and not run`, table(report.results, columns), where(report)));
}

const form = view("kernels", (run) => {
  const { backend, shape, kernel } = run.fields;
  const target = { backend: backend.value || null, shape: shape.value || null, kernels: kernel.value ? [kernel.value] : null };
  return { check, benchmark, compile }[run.button ?? "check"](target, run);
});

for (const name of ["q_lens", "kv_lens"]) {
  form.elements[name].addEventListener("keydown", (event) => {
    if (event.key !== "Enter") return;
    event.preventDefault();
    form.requestSubmit(form.querySelector("[value=benchmark]"));
  });
}

export function showInventory(facts) {
  const menu = form.elements.kernel;
  const options = facts.kernels.map(({ name }) => new Option(name, name, false, name === menu.value));
  menu.replaceChildren(new Option("all", ""), ...options);
  const settings = (pairs) => Object.entries(pairs).map((pair) => pair.join(" ")).join(", ");
  const columns = { Kernel: (row) => code(row.name), "#Calls so far": (row) => count(row.calls), Launch: (row) => settings(row.launch) };
  document.querySelector("#inventory").replaceChildren(card("Live kernels", table(facts.kernels, columns), note(settings(facts.versions))));
}
