// The box at the foot of the page, with its Send, Stop and picture buttons.

import { Draft, touchScreen } from "./draft.js";
import { readPicture } from "./pictures.js";

const form = document.querySelector("#composer");
const refusal = document.querySelector("#refusal");
const { attach, files, send, stop, text } = form.elements;
const draft = new Draft(form);
let model; // the chosen entry of /v1/models, if there is one
let attaching = Promise.resolve(); // settles when every file that was given has been read

const seesPictures = () => Boolean(model?.capabilities.includes("vision"));
const cannotSee = () => `${model?.id ?? "This model"} cannot see pictures.`;

async function addPictures(given) {
  refusal.textContent = seesPictures() ? "" : cannotSee();
  if (!seesPictures()) return;
  for (const file of given) {
    try {
      const picture = await readPicture(file);
      draft.showPictures([...draft.pictures, picture]);
    } catch (error) {
      refusal.textContent = error.message;
    }
  }
}

function take(fileList) {
  const given = [...fileList];
  attaching = attaching.then(() => addPictures(given));
}

attach.addEventListener("click", () => files.click());
files.addEventListener("change", () => {
  take(files.files);
  files.value = "";
  focusComposer();
});
text.addEventListener("paste", (event) => {
  // An office program copies a picture of a text beside the text itself.
  const { files: pasted, types } = event.clipboardData;
  if (!pasted.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  take(pasted);
});
addEventListener("dragover", (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
});
addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  take(event.dataTransfer.files);
});

export function focusComposer() {
  if (!touchScreen.matches) text.focus();
}

export function showComposer(chosenModel, isAnswering) {
  model = chosenModel;
  attach.disabled = !seesPictures();
  attach.title = seesPictures() ? "Attach a picture" : cannotSee();
  send.disabled = !model;
  send.hidden = isAnswering;
  stop.hidden = !isAnswering;
}

export function onSend(listener) {
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    await attaching;
    if (draft.isEmpty || send.disabled || send.hidden) return;
    const { message } = draft;
    refusal.textContent = message.pictures.length && !seesPictures() ? cannotSee() : "";
    if (refusal.textContent) return;
    draft.message = { text: "", pictures: [] };
    listener(message);
  });
}

export function onStop(listener) {
  stop.addEventListener("click", () => {
    listener();
    focusComposer();
  });
  addEventListener("keydown", (event) => {
    const closesDialog = document.querySelector("dialog[open], :popover-open");
    if (event.key === "Escape" && !event.isComposing && !closesDialog) listener();
  });
}
