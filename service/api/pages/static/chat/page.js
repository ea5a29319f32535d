// The chat page: which conversation is on show, and what each action does to it. The address's fragment is its id.

import { announce } from "./announcer.js";
import { fillAnswer, newAnswer } from "./answer.js";
import { focusComposer, onSend, onStop, showComposer } from "./composer.js";
import { addTurn, branch, chooseVersion, newConversation } from "./conversation.js";
import { chosenModel, onModelChange, preferModel, refreshModels, shortName } from "./models.js";
import { onNewKey, settings } from "./settings.js";
import { showSidebar } from "./sidebar.js";
import { deleteConversation, loadConversation, onChangeElsewhere, saveConversation } from "./store.js";
import { allowChanges, focusVersionPicker, scrollToEnd, showTranscript, updateLastAnswer } from "./transcript.js";

// The browser may share its processor with the model, and each redraw parses the whole answer. So a long one is redrawn less often.
const SHORTEST_PAUSE = 60; // milliseconds between redraws
const PAUSE_PER_REDRAW_TIME = 10;

// By a conversation's id, its `conversation`, `stopping` and `waitingFor`. An answer goes on while another conversation is on show.
const answering = new Map();
let shown = newConversation();
let redraw = null;
let pause = SHORTEST_PAUSE;

const actions = {
  edit: (turn, message) => ask(turn.parent, message),
  retry: (turn) => answer(shown, turn.parent),
  choose(turn) {
    const button = document.activeElement.name;
    chooseVersion(shown, turn);
    show();
    focusVersionPicker(branch(shown, turn.parent).length, button);
    save(shown);
  },
};

function showControls() {
  const isAnswering = answering.has(shown.id);
  showComposer(chosenModel(), isAnswering);
  allowChanges(!isAnswering);
}

function showProgress() {
  redraw = null;
  const start = performance.now();
  if (answering.has(shown.id)) updateLastAnswer(answering.get(shown.id).waitingFor);
  pause = Math.max(SHORTEST_PAUSE, PAUSE_PER_REDRAW_TIME * (performance.now() - start));
}

function show() {
  document.title = shown.title ? `${shown.title} · latentserve` : "latentserve";
  showTranscript(shown, actions);
  showProgress();
  showControls();
}

const listConversations = () => showSidebar(shown.id, remove);

async function save(conversation) {
  await saveConversation(conversation);
  await listConversations();
}

async function remove(id) {
  answering.get(id)?.stopping.abort();
  answering.delete(id);
  await deleteConversation(id);
  await (id === shown.id ? open() : listConversations());
  focusComposer();
}

// Adds an answer to the user's turn at index `question`.
async function answer(conversation, question) {
  const model = chosenModel();
  if (!model) return;
  const turn = addTurn(conversation, question, newAnswer(model.id));
  const stopping = new AbortController();
  const waitingFor = model.loaded ? "Reading…" : `Loading ${shortName(model.id)}…`;
  answering.set(conversation.id, { conversation, stopping, waitingFor });
  show();
  scrollToEnd();
  focusComposer();
  announce(waitingFor);
  save(conversation);

  await fillAnswer(turn, branch(conversation, question), settings, stopping.signal, () => {
    redraw ??= setTimeout(showProgress, pause);
  });

  const wasDeleted = !answering.delete(conversation.id);
  if (wasDeleted) return;
  if (conversation === shown) {
    updateLastAnswer(null);
    showControls();
    announce(turn.ending === "stopped" ? "Stopped." : turn.text);
  }
  save(conversation);
  refreshModels();
}

// Adds a user's turn after the one at index `parent`, and has it answered.
function ask(parent, message) {
  if (!chosenModel() || answering.has(shown.id)) return;
  if (!shown.turns.length) history.replaceState(null, "", `#${shown.id}`);
  answer(shown, addTurn(shown, parent, { role: "user", ...message }).index);
}

// Shows the conversation that the address names, or else a new one.
async function open() {
  const id = location.hash.slice(1);
  const found = answering.get(id)?.conversation ?? (await loadConversation(id));
  if (id !== location.hash.slice(1)) return;
  shown = found ?? newConversation();
  show();
  scrollToEnd();
  if (found) preferModel(found.turns[found.last].model);
  await listConversations();
}

onSend((message) => ask(shown.last, message));
onStop(() => answering.get(shown.id)?.stopping.abort());
onModelChange(showControls);
onNewKey(() => refreshModels().then(() => document.querySelector("#key").hidden && focusComposer()));
onChangeElsewhere((id) => (id === shown.id ? open() : listConversations()));
addEventListener("hashchange", () => open().then(focusComposer));
document.addEventListener("visibilitychange", () => {
  // This is the last event that a page is sure to get before it is closed.
  if (document.hidden) answering.forEach(({ conversation }) => saveConversation(conversation));
  else refreshModels();
});

await open();
await refreshModels();
