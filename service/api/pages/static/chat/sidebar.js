// The list of conversations. On a narrow screen it is a popover.

import { element } from "../shared/elements.js";
import { iconButton } from "./buttons.js";
import { loadSummaries } from "./store.js";

const sidebar = document.querySelector("#sidebar");
const list = sidebar.querySelector("ul");

sidebar.addEventListener("click", (event) => {
  if (event.target.closest("a")) sidebar.togglePopover(false);
});

export async function showSidebar(shownId, onDelete) {
  const entry = ({ id, title }) => {
    const link = element("a", { href: `#${id}`, title, dir: "auto", ariaCurrent: id === shownId ? "page" : null }, title);
    const remove = iconButton("remove", `Delete ${title}`, () => confirm(`Delete “${title}”?`) && onDelete(id));
    return element("li", {}, link, remove);
  };
  list.replaceChildren(...(await loadSummaries()).map(entry));
}
