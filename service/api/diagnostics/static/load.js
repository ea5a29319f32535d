// The server's load, from /metrics.

import { count, percent, terms } from "./parts.js";

const UNKNOWN = "–";
const box = document.querySelector("#load");
let earlier = {};

export function readMetrics(text) {
  const series = (name) => [...text.matchAll(new RegExp(`^latentserve_${name}\\{.*\\} (\\S+)$`, "gm"))];
  // Each model has a series of its own. With none, the figure is unknown.
  const combined = (name, combine) => {
    const values = series(name).map((match) => Number(match[1]));
    return values.length ? values.reduce((a, b) => combine(a, b)) : NaN;
  };
  const sum = (a, b) => a + b;
  return {
    running: combined("num_requests_running", sum),
    waiting: combined("num_requests_waiting", sum),
    cache: combined("kv_cache_usage_perc", Math.max),
    tokens: combined("generation_tokens_total", sum),
    started: combined("generation_tokens_created", Math.min),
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
