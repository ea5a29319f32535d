// A view's form, its error and its result. A result is dimmed unless the latest run gave it.

import { onConnect, onRestart } from "./connection.js";
import { fieldOf, inLabels } from "./labels.js";

// Calls `work({ fields, button, signal, show })` when the form is sent. A live form also does after every change.
export function view(name, work, { live = false } = {}) {
  const section = document.querySelector(`[data-view=${name}]`);
  const [form, alert, result] = ["form", "[role=alert]", ".result"].map((part) => section.querySelector(part));
  const stop = form.elements.stop;
  let [failure, lastRun, changed] = [null, null, false];

  const entries = () => new URLSearchParams(new FormData(form)).toString();
  const dim = () => result.classList.add("stale");

  function show(...parts) {
    result.replaceChildren(...parts);
    result.classList.remove("stale");
  }

  function showFailure(error) {
    failure = error;
    alert.textContent = error ? inLabels(form, error) : "";
    const wrong = fieldOf(form, error?.param);
    for (const field of form.elements) field.ariaInvalid = field === wrong ? "true" : null;
  }

  async function run(button) {
    const stopping = new AbortController();
    if (stop) [stop.disabled, stop.onclick] = [false, () => stopping.abort()];
    lastRun = entries();
    showFailure(null);
    dim();
    try {
      await work({ fields: form.elements, button, signal: stopping.signal, show });
    } catch (error) {
      if (stopping.signal.aborted) return;
      showFailure(error);
      dim();
    } finally {
      if (stop) stop.disabled = true;
    }
  }

  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (form.ariaBusy) {
      changed = live && entries() !== lastRun;
      return;
    }
    form.ariaBusy = "true";
    do {
      changed = false;
      await run(event.submitter?.value);
    } while (changed);
    form.ariaBusy = null;
  });
  form.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
  });
  // A field reports its change when it is left, which may be after Enter has sent it, and for a tap on the result.
  if (live) form.addEventListener("change", () => entries() !== lastRun && form.requestSubmit());
  onRestart(dim);
  onConnect(() => failure?.passing && showFailure(null));
  return form;
}
