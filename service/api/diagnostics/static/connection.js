// Watches the server: says when it is away, shows its load, and connects again when it is back.

import { say } from "../../static/shared/elements.js";
import { onKey, stopAsking } from "../../static/shared/key.js";
import { KeyNeeded, probe } from "../../static/shared/server.js";
import { diagnose } from "./diagnose.js";
import { readMetrics, showLoad } from "./load.js";

const INTERVAL = 1000; // milliseconds between looks
const PATIENCE = 5000; // milliseconds for an answer, as a frozen server never refuses

const status = document.querySelector("#status");
const listeners = { connect: [], restart: [] };
let settled = false; // connected, or waiting for a key
let started; // when the process that last answered began

// A listener to `onConnect` is given what /diagnostics/kernels answered.
export const onConnect = (listener) => listeners.connect.push(listener);
export const onRestart = (listener) => listeners.restart.push(listener);

function report(error) {
  // After a refused key only another key can help, so the page does not ask again and again.
  settled = error instanceof KeyNeeded;
  say(status, settled ? "" : `${error.message} This page will carry on by itself when the server is ready.`);
}

async function connect() {
  const facts = await diagnose("kernels", undefined, AbortSignal.timeout(PATIENCE));
  settled = true;
  stopAsking();
  for (const listener of listeners.connect) listener(facts);
}

async function look() {
  const signal = AbortSignal.timeout(PATIENCE);
  // A proxy may keep /metrics to itself, and the rest of the page works without it.
  const metrics = await probe("metrics", signal).then(readMetrics, () => ({}));
  showLoad(metrics);
  if (started && metrics.started && metrics.started !== started) {
    settled = false;
    for (const listener of listeners.restart) listener();
  }
  started = metrics.started || started;
  await probe("ready", signal);
  if (!settled) await connect();
  say(status, "");
}

async function keepLooking() {
  await look().catch(report);
  setTimeout(keepLooking, INTERVAL);
}

export function watch() {
  onKey(() => connect().catch(report));
  showLoad();
  keepLooking();
}
