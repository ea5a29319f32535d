// Requests to the server. Every way that one can fail becomes a `Failure`, in the page's words.

import { askForKey, authorization } from "./key.js";

const UNREACHABLE = "The server cannot be reached.";
const BROKEN_OFF = "The connection to the server broke before the answer was finished.";
const NO_SERVER = [502, 503, 504]; // what a proxy answers in its place

export class Failure extends Error {
  // `param` names the field at fault. A `passing` failure is over once the page has connected again.
  constructor(message, { param, code, passing = false } = {}) {
    super(message);
    Object.assign(this, { param, code, passing });
  }
}

export class KeyNeeded extends Failure {
  constructor() {
    super("This needs the server's API key. Enter it above.", { passing: true });
  }
}

// Each browser has its own words for a lost connection, and none of them is plain.
function orFail(promise, message) {
  return promise.catch(() => {
    throw new Failure(message, { passing: true });
  });
}

async function refusal(response) {
  const { status } = response;
  const error = (await response.json().catch(() => null))?.error;
  if (error?.message) return new Failure(error.message, { param: error.param, code: error.code, passing: status === 503 });
  if (NO_SERVER.includes(status)) return new Failure(UNREACHABLE, { passing: true });
  return new Failure(`The server, or a proxy before it, answered with status ${status}.`);
}

async function send(path, body, signal) {
  const headers = { "Content-Type": "application/json", ...authorization() };
  const request = { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal, cache: "no-store" };
  const response = await orFail(fetch(path, request), UNREACHABLE);
  if (response.ok) return response;
  const failure = await refusal(response);
  const needsAdmin = failure.code === "admin_only";
  if (response.status !== 401 && !needsAdmin) throw failure;
  askForKey(needsAdmin);
  throw new KeyNeeded();
}

export async function probe(path, signal) {
  return orFail((await send(path, undefined, signal)).text(), UNREACHABLE);
}

export async function ask(path, body, signal) {
  return orFail((await send(path, body, signal)).json(), BROKEN_OFF);
}

export async function* stream(path, body, signal) {
  const response = await send(path, { ...body, stream: true }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read; !(read = await orFail(reader.read(), BROKEN_OFF)).done; ) {
    const lines = (unfinished + read.value).split("\n\n");
    unfinished = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Failure(event.error.message, { param: event.error.param });
      yield event;
    }
  }
  throw new Failure(BROKEN_OFF, { passing: true });
}
