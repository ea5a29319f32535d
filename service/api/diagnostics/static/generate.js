import { element } from "../../static/shared/elements.js";
import { stream } from "../../static/shared/server.js";
import { card, figures, legend, note, warning } from "./parts.js";
import * as typed from "./typed.js";
import { view } from "./view.js";

const shade = (doubt) => `color-mix(in srgb, var(--warm) ${doubt}%, transparent)`;

function token(text, logprob, guessed) {
  const title = `probability ${Math.exp(logprob).toPrecision(3)}${guessed ? ", guessed" : ""}`;
  const span = element("span", { title }, text);
  span.classList.toggle("guessed", guessed);
  span.style.setProperty("--doubt", `${Math.round(100 - 100 * Math.exp(logprob))}%`);
  return span;
}

view("generate", async ({ fields, signal, show }) => {
  const content = typed.text(fields.prompt);
  const prompt = fields.kind.value === "chat" ? { messages: [{ role: "user", content }] } : { prompt: content };
  const settings = { max_tokens: typed.integer(fields.max_tokens), temperature: typed.decimal(fields.temperature) };
  const [speed, answer] = [element("div"), element("p", { id: "answer" })];
  const shades = legend({ "probability 1": shade(0), "one half": shade(50), "near 0": shade(100) });
  const key = note("An underlined token was guessed ahead and then confirmed, so it took no step of its own.");
  const sent = performance.now();
  let [first, tokens, total, unshown, guessed] = [0, 0, 0, 0, 0];
  let finished = false;
  signal.addEventListener("abort", () => finished || answer.after(warning("Stopped before the answer was finished.")));
  for await (const event of stream("generate", { ...prompt, ...settings, logprobs: true }, signal)) {
    if (!first) show(speed, card("Answer", answer, shades, key));
    const [now, logprob] = [performance.now(), event.logprobs[0] ?? 0];
    [first, tokens, total, unshown] = [first || now, tokens + event.token_ids.length, total + logprob, unshown + logprob];
    guessed += event.guessed;
    finished = Boolean(event.finish_reason);
    // A character may take several tokens, and is shaded by all of them.
    if (event.text) {
      answer.append(token(event.text, unshown, event.guessed));
      unshown = 0;
    }
    const rate = event.timings?.tokens_per_second ?? (1000 * (tokens - 1)) / (now - first);
    const facts = {
      "Tokens a second": Number.isFinite(rate) ? rate.toFixed(1) : "–",
      "First token": `${Math.round(first - sent)} ms`,
      Tokens: event.finish_reason ? `${tokens} (${event.finish_reason})` : tokens,
      Guessed: guessed,
      Perplexity: tokens ? Math.exp(-total / tokens).toFixed(2) : "–",
    };
    speed.replaceChildren(figures(facts));
  }
});
