// Buttons that show an icon, from the symbols in chat.html.

import { element, shape } from "../shared/elements.js";
import { announce } from "./announcer.js";

const TICK_SHOWN = 1500; // milliseconds

const icon = (name) => shape("svg", { "aria-hidden": "true" }, shape("use", { href: `#icon-${name}` }));

export function iconButton(name, label, onclick) {
  return element("button", { type: "button", className: "icon", name, ariaLabel: label, title: label, onclick }, icon(name));
}

// `navigator.clipboard` is missing over plain HTTP, which is how a phone reaches a server on its network.
function copy(text) {
  const focused = document.activeElement;
  const source = element("textarea", { className: "unseen", value: text, readOnly: true });
  document.body.append(source);
  source.select();
  const copied = document.execCommand("copy");
  source.remove();
  focused.focus({ preventScroll: true });
  return copied;
}

export function copyButton(label, text) {
  const button = iconButton("copy", label, () => {
    if (!copy(text)) return announce("The browser did not allow copying.");
    announce("Copied.");
    button.replaceChildren(icon("done"));
    setTimeout(() => button.replaceChildren(icon("copy")), TICK_SHOWN);
  });
  return button;
}
