// The server's load, from /metrics.

import { count, percent, terms } from "./parts.js";

const UNKNOWN = "–";
const box = document.querySelector("#load");
let earlier = {};

export function readMetrics(text) {
  const value = (name) => Number(text.match(new RegExp(`^latentserve_${name} (\\S+)`, "m"))?.[1]);
  return {
    running: value("num_requests_running"),
    waiting: value("num_requests_waiting"),
    cache: value("kv_cache_usage_perc"),
    tokens: value("generation_tokens_total"),
    started: value("generation_tokens_created"),
    seconds: performance.now() / 1000,
  };
}

// With no metrics, every figure is unknown.
export function showLoad(metrics = {}) {
  const rate = (metrics.tokens - earlier.tokens) / (metrics.seconds - earlier.seconds);
  const known = (value, format) => (value >= 0 ? format(value) : UNKNOWN);
  const byLabel = {
    Running: known(metrics.running, count),
    Waiting: known(metrics.waiting, count),
    "Cache in use": known(metrics.cache, (share) => (share > 0 && share < 0.01 ? "<1%" : percent(share))),
    "Tokens a second": known(Math.round(rate), count),
  };
  box.replaceChildren(...terms(byLabel));
  earlier = metrics;
}
