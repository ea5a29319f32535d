// The element of one turn. `actions` has `edit(turn, message)`, `retry(turn)` and `choose(turn)`.

import { element, say } from "../shared/elements.js";
import { copyButton, iconButton } from "./buttons.js";
import { Draft, thumbnail } from "./draft.js";
import { showMarkdown } from "./markdown.js";
import { shortName } from "./models.js";

const ENDINGS = {
  stopped: "Stopped.",
  length: "The answer reached its limit of tokens.",
  null: "The answer was not finished.",
};

const article = (className, ariaLabel, ...children) => element("article", { className, ariaLabel }, ...children);

function versionPicker(turn, versions, actions) {
  if (versions.length === 1) return [];
  const place = versions.indexOf(turn);
  const step = (name, label, version) => Object.assign(iconButton(name, label, () => actions.choose(version)), { disabled: !version });
  const count = element("span", { className: "version" }, `${place + 1} / ${versions.length}`);
  return [step("previous", "Previous version", versions[place - 1]), count, step("next", "Next version", versions[place + 1])];
}

function openEditor(shown, turn, actions) {
  const cancel = element("button", { type: "button", className: "quiet", onclick: close }, "Cancel");
  const box = element("textarea", { name: "text", rows: 1, dir: "auto", ariaLabel: "Edited message" });
  const form = element("form", { className: "editor" }, element("div", { className: "pictures" }), box, cancel, element("button", {}, "Send"));
  const draft = new Draft(form);

  function close() {
    form.replaceWith(shown);
    shown.querySelector("[name=edit]").focus();
  }
  form.addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !event.isComposing) close();
  });
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    if (!draft.isEmpty) actions.edit(turn, draft.message);
  });
  shown.replaceWith(form);
  draft.message = turn;
  box.focus();
}

export function questionElement(turn, versions, actions) {
  const pictures = element("div", { className: "pictures" }, ...turn.pictures.map(thumbnail));
  const text = element("p", { className: "bubble", dir: "auto" }, turn.text);
  const edit = iconButton("edit", "Edit", () => openEditor(shown, turn, actions));
  const controls = element("fieldset", {}, ...versionPicker(turn, versions, actions), edit);
  const shown = article("question", "You", pictures, text, element("footer", {}, copyButton("Copy", turn.text), controls));
  return shown;
}

function statistics({ model, tokens, tokensPerSecond, firstTokenSeconds }) {
  const facts = [shortName(model)];
  if (tokensPerSecond) facts.push(`${tokensPerSecond.toFixed(1)} tokens/s`);
  if (tokens) facts.push(`${tokens.toLocaleString("en")} token${tokens === 1 ? "" : "s"}`, `first in ${firstTokenSeconds.toFixed(1)} s`);
  return facts.map((fact) => element("span", {}, fact));
}

// Returns the element, and `update(waitingFor)`, which shows the turn as it now is. `waitingFor` is null once it has ended.
export function answerElement(turn, versions, actions) {
  const summary = element("summary");
  const reasoning = element("div", { className: "markdown", dir: "auto" });
  const fold = element("details", { className: "reasoning" }, summary, reasoning);
  const text = element("div", { className: "markdown text", dir: "auto" });
  const note = element("p", { className: "note" });
  const error = element("p", { role: "alert" });
  const facts = element("p", { className: "facts" });
  const retry = iconButton("retry", "Retry", () => actions.retry(turn));
  const controls = element("fieldset", {}, retry, ...versionPicker(turn, versions, actions));
  const copy = element("span");
  const shown = article("answer", "Answer", fold, text, note, error, element("footer", {}, copy, controls, facts));

  // Folded reasoning is not rendered, as it may be long.
  const showReasoning = () => fold.open && showMarkdown(reasoning, turn.reasoning);
  fold.addEventListener("toggle", showReasoning);

  function update(waitingFor) {
    const isStreaming = waitingFor !== null;
    const isThinking = isStreaming && !turn.text.trim();
    shown.ariaBusy = isStreaming ? "true" : null;
    fold.hidden = !turn.reasoning.trim();
    summary.classList.toggle("pulsing", isThinking);
    say(summary, isThinking ? "Thinking…" : "Reasoning");
    showReasoning();
    showMarkdown(text, turn.text);
    note.classList.toggle("pulsing", isStreaming);
    if (isStreaming) say(note, turn.tokens ? "" : waitingFor);
    else say(note, ENDINGS[turn.ending] ?? "");
    say(error, turn.error);
    facts.replaceChildren(...statistics(turn));
    if (!isStreaming && turn.text) copy.replaceChildren(copyButton("Copy", turn.text));
  }
  return { shown, update };
}
