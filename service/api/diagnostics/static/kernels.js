import { benchmark, showDefaultLengths } from "./benchmark.js";
import { diagnose } from "./diagnose.js";
import { bar, card, code, count, note, small, table, verdict } from "./parts.js";
import { NAMES, where } from "./report.js";
import { stepwise } from "./stepwise.js";
import { view } from "./view.js";

const inventory = document.querySelector("#inventory");
const yesOrNo = (fact) => (fact ? "yes" : "no");

function verdicts(reports, finished) {
  const results = reports.flatMap((report) => report.results);
  const wrong = results.filter((row) => !row.passed);
  const columns = {
    Result: (row) => verdict(row.passed, row.passed ? "ok" : "wrong"),
    ...NAMES,
    "#Error": (row) => small(row.max_abs_error),
    "#Tolerance": (row) => small(row.tolerance),
    ...(wrong.some((row) => row.problem) && { Problem: (row) => row.problem ?? "" }),
  };
  const title = wrong.length ? `${wrong.length} of ${results.length} cases are wrong` : `All ${results.length} cases agree with float64`;
  const heading = finished ? verdict(!wrong.length, title) : `${results.length} cases checked so far`;
  return [card(heading, table([...wrong, ...results.filter((row) => row.passed)], columns), where(reports[0]))];
}

function check(target, run) {
  return stepwise("Checking", target, run, (kernel) => diagnose("check", { ...target, kernels: [kernel] }, run.signal), verdicts);
}

async function compile({ shape }, { fields, signal, show }) {
  const report = await diagnose("compile", { shape, arch: Number(fields.arch.value) }, signal);
  const columns = {
    Kernel: NAMES.Kernel,
    Steps: (row) => row.steps.join(", "),
    "Shared memory": (row) => bar(row.shared_memory / row.shared_memory_limit, `${(row.shared_memory / 1024).toFixed(1)} KiB`),
    "#Registers": (row) => row.registers,
    "#Spilled bytes": (row) => (row.spills ? verdict(false, row.spills) : 0),
    "Tensor cores": (row) => yesOrNo(row.tensor_cores),
    Pipelined: (row) => yesOrNo(row.pipelined),
  };
  const loops = report.results.flatMap((row) => row.loops.map((loop) => ({ ...row, ...loop })));
  const loopColumns = {
    Kernel: columns.Kernel,
    Steps: columns.Steps,
    "#Instructions": (loop) => count(loop.instructions),
    "#Bytes loaded": (loop) => count(loop.bytes_loaded),
    "#FLOP": (loop) => count(loop.flop),
    "#FLOP per byte": (loop) => (loop.bytes_loaded ? count(Math.round(loop.flop / loop.bytes_loaded)) : ""),
    "#FLOP per instruction": (loop) => count(Math.round(loop.flop / loop.instructions)),
  };
  const counted = note("One iteration of one program, counted in the machine code. An instruction is a warp's. Nothing was timed.");
  show(
    card(`Compiled for ${report.device}, and not run`, table(report.results, columns), where(report)),
    ...(loops.length ? [card("Inner loops on the tensor cores", table(loops, loopColumns), counted)] : []),
  );
}

const form = view("kernels", async (run) => {
  const { backend, shape, kernel } = run.fields;
  const target = { backend: backend.value || null, shape: shape.value || null, kernels: kernel.value ? [kernel.value] : null };
  await { check, benchmark, compile }[run.button ?? "check"](target, run);
  refreshInventory();
});

for (const name of ["q_lens", "kv_lens"]) {
  form.elements[name].addEventListener("keydown", (event) => {
    if (event.key !== "Enter") return;
    event.preventDefault();
    form.requestSubmit(form.querySelector("[value=benchmark]"));
  });
}

let latestFacts;
form.elements.backend.addEventListener("change", () => latestFacts && showDefaultLengths(form.elements, latestFacts));

export function showInventory(facts) {
  latestFacts = facts;
  showDefaultLengths(form.elements, facts);
  const menu = form.elements.kernel;
  if (menu.length === 1) menu.append(...facts.kernels.map(({ name }) => new Option(name)));
  const settings = (pairs) => Object.entries(pairs).map((pair) => pair.join(" ")).join(", ");
  const columns = { Kernel: (row) => code(row.name), "#Calls so far": (row) => count(row.calls), Launch: (row) => settings(row.launch) };
  inventory.replaceChildren(card("Live kernels", table(facts.kernels, columns), note(settings(facts.versions))));
}

// The status line reports a server that is away, and the table is drawn again when it is back.
export function refreshInventory() {
  if (inventory.hasChildNodes()) diagnose("kernels").then(showInventory, () => {});
}
