import { attentionForm } from "./attention.js";
import "./generate.js";
import { showInventory } from "./kernels.js";
import { maskForm } from "./mask.js";
import { diagnose, onKey, showingErrors } from "./server.js";
import "./trace.js";

function showView() {
  const links = [...document.querySelectorAll("nav a")];
  const current = links.find((link) => link.hash === location.hash) ?? links[0];
  for (const link of links) {
    link.ariaCurrent = link === current ? "page" : null;
    document.querySelector(`[data-view=${link.hash.slice(1)}]`).hidden = link !== current;
  }
}

function connect() {
  return showingErrors(async () => {
    const facts = await diagnose("kernels");
    const how = facts.interpreted ? "interpreted" : `${facts.threads} threads`;
    const where = [`${facts.backend} backend`, facts.device, how, facts.dtype, `${facts.layers} layers`];
    document.querySelector("#machine").textContent = where.join(" · ");
    attentionForm.elements.layer.max = facts.layers - 1;
    attentionForm.elements.head.max = facts.shape[0] - 1;
    showInventory(facts);
    if (!facts.interpreted) maskForm.requestSubmit();
  });
}

addEventListener("hashchange", showView);
onKey(connect);
showView();
connect();
