// The turns of the branch on show. The view follows an answer as it grows, unless the reader has scrolled up.

import { branch, versionsOf } from "./conversation.js";
import { answerElement, questionElement } from "./turns.js";

const NEAR_THE_END = 24; // pixels

const scroller = document.querySelector("#scroller");
const transcript = document.querySelector("#transcript");
let updateAnswer; // of the last turn
let following = true;
let lastTop = 0;

function follow() {
  if (following) scroller.scrollTop = scroller.scrollHeight;
}

scroller.addEventListener("scroll", () => {
  const { scrollTop, scrollHeight, clientHeight } = scroller;
  const distance = scrollHeight - scrollTop - clientHeight;
  if (scrollTop < lastTop) following = distance < 1;
  else following ||= distance < NEAR_THE_END;
  lastTop = scrollTop;
});
// What a reader unfolds or edits stays where it is, unless it is still growing.
transcript.addEventListener("click", (event) => {
  if (event.target.closest("article:not([aria-busy]) summary, [name=edit]")) following = false;
});
const resizes = new ResizeObserver(follow);
resizes.observe(transcript);
resizes.observe(scroller);

export function showTranscript(conversation, actions) {
  const elementOf = (turn) => {
    const versions = versionsOf(conversation, turn);
    if (turn.role === "user") return questionElement(turn, versions, actions);
    const { shown, update } = answerElement(turn, versions, actions);
    update(null);
    updateAnswer = update;
    return shown;
  };
  transcript.replaceChildren(...branch(conversation, conversation.last).map(elementOf));
}

export function scrollToEnd() {
  following = true;
  follow();
}

// Shows the last answer as it now is. `waitingFor` says what holds up its first token, and is null once it has ended.
export function updateLastAnswer(waitingFor) {
  updateAnswer(waitingFor);
}

// Turns the buttons that would change the conversation on or off.
export function allowChanges(allowed) {
  for (const controls of transcript.querySelectorAll("fieldset")) controls.disabled = !allowed;
}

// Keeps a keyboard user's place, after the turn at `depth` has been replaced by another version.
export function focusVersionPicker(depth, name) {
  following = false;
  const turn = transcript.children[depth];
  const enabled = [...turn.querySelectorAll(":is([name=previous], [name=next]):enabled")];
  (enabled.find((button) => button.name === name) ?? enabled[0]).focus();
}
