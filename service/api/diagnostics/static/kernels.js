import { bar, card, code, count, figures, milliseconds, note, small, table, verdict } from "./parts.js";
import { diagnose, integers, onSubmit } from "./server.js";

const NAMES = { Kernel: (row) => code(row.kernel), Case: (row) => row.case };
const yesOrNo = (fact) => (fact ? "yes" : "no");

function where({ backend, device, interpreted, dtype, shape }) {
  const parts = [backend && `${backend} backend`, device, interpreted && "interpreted", dtype, `[H, R, D, E, V] = [${shape.join(", ")}]`];
  return note(parts.filter(Boolean).join(" · "));
}

async function check(target) {
  const report = await diagnose("check", target);
  const wrong = report.results.filter((row) => !row.passed);
  const columns = {
    Result: (row) => verdict(row.passed, row.passed ? "ok" : "wrong"),
    ...NAMES,
    "#Error": (row) => small(row.max_abs_error),
    "#Tolerance": (row) => small(row.tolerance),
    ...(wrong.some((row) => row.problem) && { Problem: (row) => row.problem ?? "" }),
  };
  const title = wrong.length ? `${wrong.length} of ${report.results.length} cases are wrong` : `All ${report.results.length} cases agree with float64`;
  return [card(verdict(report.passed, title), table([...wrong, ...report.results.filter((row) => row.passed)], columns), where(report))];
}

async function benchmark(target, values) {
  const lengths = (name, label) => (values[name].trim() ? integers(values[name], label) : null);
  const report = await diagnose("benchmark", { ...target, q_lens: lengths("q_lens", "Queries"), kv_lens: lengths("kv_lens", "Keys") });
  const columns = {
    "Share of the ceiling": (row) => bar(row.ceiling_share, `${Math.round(100 * row.ceiling_share)}%`),
    ...NAMES,
    "#ms": (row) => milliseconds(row.seconds),
    "#GB/s": (row) => row.gb_per_s.toFixed(1),
    "#GFLOP/s": (row) => (row.gflop_per_s ? row.gflop_per_s.toFixed(1) : ""),
    "#× torch": (row) => row.torch_ratio.toFixed(2),
  };
  const { gb_per_s, gflop_per_s } = report.ceilings;
  return [
    figures({ "Memory ceiling": `${count(Math.round(gb_per_s))} GB/s`, "Arithmetic ceiling": `${count(Math.round(gflop_per_s))} GFLOP/s` }),
    card(`Queries ${report.q_lens.join(", ")} over keys ${report.kv_lens.join(", ")}`, table(report.results, columns), where(report)),
  ];
}

async function compile({ shape }, values) {
  const report = await diagnose("compile", { shape, arch: Number(values.arch) });
  const columns = {
    Kernel: NAMES.Kernel,
    "Shared memory": (row) => bar(row.shared_memory / row.shared_memory_limit, `${(row.shared_memory / 1024).toFixed(1)} KiB`),
    "#Registers": (row) => row.registers,
    "#Spilled bytes": (row) => (row.spills ? verdict(false, row.spills) : 0),
    "Tensor cores": (row) => yesOrNo(row.tensor_cores),
    Pipelined: (row) => yesOrNo(row.pipelined),
  };
  return [card(`Compiled for ${report.device}, and not run`, table(report.results, columns), where(report))];
}

const form = onSubmit("kernels", async (values, button, box) => {
  const target = { backend: values.backend || null, shape: values.shape || null, kernels: values.kernel ? [values.kernel] : null };
  box.replaceChildren(...(await { check, benchmark, compile }[button ?? "check"](target, values)));
});

for (const name of ["q_lens", "kv_lens"]) {
  form.elements[name].addEventListener("keydown", (event) => {
    if (event.key !== "Enter") return;
    event.preventDefault();
    form.requestSubmit(form.querySelector("[value=benchmark]"));
  });
}

export function showInventory(facts) {
  form.elements.kernel.replaceChildren(new Option("all", ""), ...facts.kernels.map(({ name }) => new Option(name)));
  const settings = (pairs) => Object.entries(pairs).map((pair) => pair.join(" ")).join(", ");
  const columns = { Kernel: (row) => code(row.name), "#Calls so far": (row) => count(row.calls), Launch: (row) => settings(row.launch) };
  document.querySelector("#kernels-result").replaceChildren(card("Live kernels", table(facts.kernels, columns), note(settings(facts.versions))));
}
