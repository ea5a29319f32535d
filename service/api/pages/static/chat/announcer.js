// Speaks to a screen reader. The transcript is not a live region, as it would be read again at every token.

const region = document.querySelector("#announcer");

export function announce(text) {
  region.textContent = text;
}
