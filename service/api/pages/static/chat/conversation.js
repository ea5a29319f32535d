// A conversation, as plain data. Its turns form a tree, so that an edit or a retry adds a version and loses nothing.
//
// A turn has its `index` in `turns`, its `parent`'s index (null at the start), a `role` and a `text`. A user's turn also has
// `pictures`, and answer.js lists an assistant's fields. `last` is the index of the turn that ends the branch on show.

const TITLE_LENGTH = 80;

export function newConversation() {
  // Not `crypto.randomUUID`, which a page has only under HTTPS or on localhost.
  const id = crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
  return { id, title: "", updated: 0, turns: [], last: null };
}

export function addTurn(conversation, parent, fields) {
  const turn = { ...fields, index: conversation.turns.length, parent };
  conversation.turns.push(turn);
  conversation.last = turn.index;
  conversation.updated = Date.now();
  if (parent === null) conversation.title = Array.from(turn.text.trim()).slice(0, TITLE_LENGTH).join("") || "A picture";
  return turn;
}

// The turns from the start to the one at `index`.
export function branch({ turns }, index) {
  const found = [];
  for (let at = index; at !== null; at = turns[at].parent) found.push(turns[at]);
  return found.reverse();
}

export const versionsOf = ({ turns }, turn) => turns.filter((other) => other.parent === turn.parent);

// Shows `turn`, followed by the latest version of each later turn.
export function chooseVersion(conversation, turn) {
  const latestReply = ({ index }) => conversation.turns.findLast((other) => other.parent === index);
  for (let next = turn; next; next = latestReply(next)) conversation.last = next.index;
}
