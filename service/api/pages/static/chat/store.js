// What the browser keeps, in IndexedDB: the conversations, a summary of each for the list, and preferences.
// If the browser refuses, the page says so and the chat goes on.

import { say } from "../shared/elements.js";

const STORES = ["conversations", "summaries", "preferences"];

const otherTabs = new BroadcastChannel("conversations");
const database = new Promise((resolve, reject) => {
  const opening = indexedDB.open("latentserve", 1);
  opening.onupgradeneeded = () => STORES.forEach((name) => opening.result.createObjectStore(name));
  opening.onsuccess = () => resolve(opening.result);
  opening.onerror = () => reject(opening.error);
});

// Runs `work` on the stores in one transaction. Gives the result of the request that it returns, or undefined on a failure.
async function transact(mode, work) {
  try {
    const transaction = (await database).transaction(STORES, mode);
    const request = work(Object.fromEntries(STORES.map((name) => [name, transaction.objectStore(name)])));
    transaction.commit(); // at once, as the page may be closing
    return await new Promise((resolve, reject) => {
      transaction.oncomplete = () => resolve(request?.result);
      transaction.onabort = () => reject(transaction.error);
    });
  } catch (error) {
    say(document.querySelector("#unsaved"), `This browser is not keeping conversations (${error.name}).`);
  }
}

export const loadPreference = (name) => transact("readonly", ({ preferences }) => preferences.get(name));
export const savePreference = (name, value) => transact("readwrite", ({ preferences }) => preferences.put(value, name));
export const loadConversation = (id) => transact("readonly", ({ conversations }) => conversations.get(id));

// The latest comes first.
export async function loadSummaries() {
  const all = (await transact("readonly", ({ summaries }) => summaries.getAll())) ?? [];
  return all.sort((one, other) => other.updated - one.updated);
}

export async function saveConversation(conversation) {
  const { id, title, updated } = conversation;
  await transact("readwrite", ({ conversations, summaries }) => {
    conversations.put(conversation, id);
    summaries.put({ id, title, updated }, id);
  });
  otherTabs.postMessage(id);
}

export async function deleteConversation(id) {
  await transact("readwrite", ({ conversations, summaries }) => {
    conversations.delete(id);
    summaries.delete(id);
  });
  otherTabs.postMessage(id);
}

// `listener` is given the id of each conversation that another tab has saved or deleted.
export function onChangeElsewhere(listener) {
  otherTabs.addEventListener("message", ({ data: id }) => listener(id));
}
