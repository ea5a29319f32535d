// The Settings dialog, whose values hold for every conversation, and the API key that a user has asked to be remembered.

import { onKey, useKey } from "../shared/key.js";
import { loadPreference, savePreference } from "./store.js";

const DEFAULTS = { system: "", temperature: 0.7, maxTokens: null, thinking: true };

const dialog = document.querySelector("#settings");
const form = dialog.querySelector("form");
const fields = form.elements;
const { remember } = document.querySelector("#key").elements;

const numberIn = (box) => (box.value ? box.valueAsNumber : null);

export const settings = { ...DEFAULTS, ...(await loadPreference("settings")) };

document.querySelector("#open-settings").addEventListener("click", () => {
  fields.system.value = settings.system;
  fields.temperature.value = settings.temperature ?? "";
  fields.maxTokens.value = settings.maxTokens ?? "";
  fields.thinking.checked = settings.thinking;
  dialog.showModal();
});
fields.cancel.addEventListener("click", () => dialog.close());
form.addEventListener("submit", () => {
  settings.system = fields.system.value;
  settings.temperature = numberIn(fields.temperature);
  settings.maxTokens = numberIn(fields.maxTokens);
  settings.thinking = fields.thinking.checked;
  savePreference("settings", settings);
});

const rememberedKey = (await loadPreference("key")) ?? "";
useKey(rememberedKey);
remember.checked = Boolean(rememberedKey);
fields.forget.hidden = !rememberedKey;
fields.forget.addEventListener("click", async () => {
  await savePreference("key", "");
  location.reload();
});

export function onNewKey(listener) {
  onKey(async (key) => {
    await savePreference("key", remember.checked ? key : "");
    fields.forget.hidden = !remember.checked;
    listener();
  });
}
