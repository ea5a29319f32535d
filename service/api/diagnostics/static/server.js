// Requests to the server, the API key, and the one place where errors show.

const errorBox = document.querySelector("#error");
const keyForm = document.querySelector("#key");
let key = "";

export function onKey(retry) {
  keyForm.addEventListener("submit", (event) => {
    event.preventDefault();
    key = keyForm.elements.key.value.trim();
    keyForm.hidden = true;
    retry();
  });
}

export async function send(path, body, signal) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal });
  if (response.ok) return response;
  if (response.status === 401) {
    keyForm.hidden = false;
    keyForm.elements.key.select();
  }
  const failure = await response.json().catch(() => null);
  throw new Error(failure?.error?.message ?? `The server answered ${response.status}.`);
}

export async function diagnose(route, body) {
  return (await send(`diagnostics/${route}`, body)).json();
}

export async function showingErrors(work) {
  errorBox.hidden = true;
  try {
    await work();
  } catch (error) {
    if (error.name === "AbortError") return;
    errorBox.textContent = error.message;
    errorBox.hidden = false;
  }
}

// Runs `work(values, button, box)` when a view's form is sent. A live form also runs it after every change.
export function onSubmit(view, work, { live = false } = {}) {
  const form = document.querySelector(`#${view}-form`);
  const box = document.querySelector(`#${view}-result`);
  let changed = false;
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (form.ariaBusy) {
      changed = live;
      return;
    }
    form.ariaBusy = "true";
    do {
      changed = false;
      await showingErrors(() => work(Object.fromEntries(new FormData(form)), event.submitter?.value, box));
    } while (changed);
    form.ariaBusy = null;
  });
  form.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
  });
  if (live) form.addEventListener("change", () => form.requestSubmit());
  return form;
}

export function integers(text, label) {
  const words = text.split(/[\s,[\]]+/).filter(Boolean);
  const wrong = words.find((word) => !/^\d+$/.test(word));
  if (wrong) throw new Error(`${label} takes whole numbers, and "${wrong}" is not one.`);
  return words.map(Number);
}
