// The list of models that can chat, from /v1/models. Asking for it is also how the page learns that it needs a key.

import { element, say } from "../shared/elements.js";
import { stopAsking } from "../shared/key.js";
import { ask, KeyNeeded } from "../shared/server.js";
import { loadPreference, savePreference } from "./store.js";

const RETRY_INTERVAL = 2000; // milliseconds
const PATIENCE = 10_000; // milliseconds for an answer, as a frozen server never refuses

const select = document.querySelector("#model");
const status = document.querySelector("#status");
let models = [];
let wanted = await loadPreference("model");
let onChange;
let retry;

export const chosenModel = () => models.find(({ id }) => id === wanted) ?? models[0];

// A hub id's owner, or a path's folders, would fill a phone's width. They are left out, unless they tell two models apart.
export function shortName(id) {
  const lastPart = (name) => name.split("/").findLast(Boolean);
  const isShared = models.some((other) => other.id !== id && lastPart(other.id) === lastPart(id));
  return isShared ? id : lastPart(id);
}

function show() {
  const group = (label, loaded) => {
    const options = models.filter((model) => model.loaded === loaded).map(({ id }) => new Option(shortName(id), id));
    return options.length ? [element("optgroup", { label }, ...options)] : [];
  };
  select.replaceChildren(...group("Loaded", true), ...group("Loads when asked", false));
  select.value = chosenModel()?.id;
  select.disabled = !models.length;
  onChange();
}

// Chooses a model, if the server has it.
export function preferModel(id) {
  wanted = id;
  show();
}

export async function refreshModels() {
  try {
    const { data } = await ask("v1/models", undefined, AbortSignal.timeout(PATIENCE));
    stopAsking();
    models = data.filter(({ capabilities }) => capabilities.includes("chat"));
    say(status, models.length ? "" : "This server has no model that can chat.");
    show();
  } catch (error) {
    if (error instanceof KeyNeeded) return say(status, "");
    say(status, `${error.message} This page will carry on by itself when the server is ready.`);
    clearTimeout(retry);
    retry = setTimeout(refreshModels, RETRY_INTERVAL);
  }
}

export function onModelChange(listener) {
  onChange = listener;
  select.addEventListener("change", () => {
    wanted = select.value;
    savePreference("model", wanted);
    listener();
  });
}
