import { attentionForm } from "./attention.js";
import { onConnect, watch } from "./connection.js";
import "./generate.js";
import { imageForm } from "./image.js";
import { refreshInventory, showInventory } from "./kernels.js";
import { maskForm } from "./mask.js";
import "./trace.js";

function showView() {
  const links = [...document.querySelectorAll("nav a:not(.away)")];
  const current = links.find((link) => link.hash === location.hash) ?? links[0];
  for (const link of links) {
    link.ariaCurrent = link === current ? "page" : null;
    document.querySelector(`[data-view=${link.hash.slice(1)}]`).hidden = link !== current;
  }
  if (current.hash === "#kernels") refreshInventory();
}

// Files that are quantised are served as they are stored, whatever --quantization says.
function quantisation({ stored_bits, quantization }) {
  if (stored_bits) return `weights of ${Number(stored_bits.toFixed(1))} bits`;
  return quantization && `${quantization} weights`;
}

onConnect((facts) => {
  const how = facts.interpreted ? "interpreted" : `${facts.threads} thread${facts.threads === 1 ? "" : "s"}`;
  const cache = facts.kv_cache_dtype !== "auto" && `${facts.kv_cache_dtype} cache`;
  const model = [facts.model, `${facts.layers} layers`, quantisation(facts), cache, facts.dtype];
  const where = [...model, `${facts.backend} backend`, facts.device, how];
  document.querySelector("#machine").textContent = where.filter(Boolean).join(" · ");
  for (const { elements } of [attentionForm, imageForm]) {
    elements.layer.max = facts.layers - 1;
    elements.heads.max = facts.shape[0] - 1;
  }
  showInventory(facts);
  if (!facts.interpreted) maskForm.requestSubmit();
});

addEventListener("hashchange", showView);
showView();
watch();
