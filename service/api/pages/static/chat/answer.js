// Asks /v1/chat/completions for an answer, and fills in an assistant's turn as it streams.

import { stream } from "../shared/server.js";

export function newAnswer(model) {
  return {
    role: "assistant",
    model,
    text: "",
    reasoning: "",
    tokens: 0,
    firstTokenSeconds: null,
    tokensPerSecond: null,
    ending: null, // the API's finish_reason, "stopped" or "failed". It stays null if the page is closed first.
    error: "",
  };
}

function messageOf({ role, text, reasoning, pictures }) {
  if (role === "assistant") return { role, content: text, reasoning_content: reasoning || undefined };
  if (!pictures.length) return { role, content: text };
  const images = pictures.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return { role, content: [...images, { type: "text", text }] };
}

function requestFor(model, history, { system, temperature, maxTokens, thinking }) {
  const messages = history.filter((turn) => turn.role === "user" || turn.text).map(messageOf);
  if (system.trim()) messages.unshift({ role: "system", content: system });
  return {
    model,
    messages,
    temperature: temperature ?? undefined,
    max_tokens: maxTokens ?? undefined,
    reasoning_effort: thinking ? undefined : "none",
    truncation: "auto",
    return_token_ids: true, // to count them as they come
  };
}

// `onChange` is called after each token. A failure is recorded in the turn, and not thrown.
export async function fillAnswer(turn, history, settings, signal, onChange) {
  const sent = performance.now();
  let first; // the time and the number of the first tokens, which may come several at once
  try {
    for await (const { choices } of stream("v1/chat/completions", requestFor(turn.model, history, settings), signal)) {
      const [{ delta, token_ids: ids = [], finish_reason: ending }] = choices;
      turn.text += delta.content ?? "";
      turn.reasoning += delta.reasoning_content ?? "";
      turn.tokens += ids.length;
      turn.ending = ending;
      if (ids.length) {
        const now = performance.now();
        first ??= { time: now, tokens: turn.tokens };
        turn.firstTokenSeconds = (first.time - sent) / 1000;
        if (now > first.time) turn.tokensPerSecond = (turn.tokens - first.tokens) / ((now - first.time) / 1000);
      }
      onChange();
    }
  } catch (error) {
    turn.ending = signal.aborted ? "stopped" : "failed";
    if (!signal.aborted) turn.error = error.message;
  }
}
