// The API key and its box, which stays until the server has accepted a key.

const form = document.querySelector("#key");
const alert = form.querySelector("[role=alert]");
let key = "";

export function authorization() {
  // A header holds bytes, and `fetch` throws on a character that is not one.
  const bytes = Array.from(new TextEncoder().encode(key), (byte) => String.fromCharCode(byte)).join("");
  return key ? { Authorization: `Bearer ${bytes}` } : {};
}

export function useKey(remembered) {
  key = remembered;
}

export function askForKey(needsAdmin) {
  // A key may hold quotes, so they are pointed out and not removed.
  const advice = /^[\p{Quotation_Mark}`]|[\p{Quotation_Mark}`]$/u.test(key) ? " Try it without the quotes." : "";
  const refusal = needsAdmin ? "This page needs an admin's key." : `That key was not accepted.${advice}`;
  alert.textContent = key ? refusal : "";
  form.hidden = false;
  form.elements.key.select();
}

export function stopAsking() {
  form.hidden = true;
}

export function onKey(tryIt) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    key = form.elements.key.value.replace(/[\p{Cc}\p{Cf}]/gu, "").trim().replace(/^(Authorization:\s*)?Bearer\s+/i, "");
    alert.textContent = "";
    tryIt(key);
  });
}
