import { card, element, figures, legend } from "./parts.js";
import { onSubmit, send } from "./server.js";

const stop = document.querySelector("#stop");
const shade = (doubt) => `color-mix(in srgb, var(--warm) ${doubt}%, transparent)`;

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read; !(read = await reader.read()).done; ) {
    const lines = (unfinished + read.value).split("\n\n");
    unfinished = lines.pop();
    for (const line of lines) if (line !== "data: [DONE]") yield JSON.parse(line.slice("data: ".length));
  }
}

function token(text, logprob) {
  const span = element("span", { title: `probability ${Math.exp(logprob).toPrecision(3)}` }, text);
  span.style.setProperty("--doubt", `${Math.round(100 - 100 * Math.exp(logprob))}%`);
  return span;
}

onSubmit("generate", async (values, _, box) => {
  const prompt = values.kind === "chat" ? { messages: [{ role: "user", content: values.prompt }] } : { prompt: values.prompt };
  const settings = { max_tokens: Number(values.max_tokens), temperature: Number(values.temperature) };
  const stopping = new AbortController();
  stop.onclick = () => stopping.abort();
  stop.disabled = false;
  try {
    const sent = performance.now();
    const response = await send("generate", { ...prompt, ...settings, logprobs: true, stream: true }, stopping.signal);
    const [speed, answer] = [element("div"), element("p", { id: "answer" })];
    const shades = legend({ "probability 1": shade(0), "one half": shade(50), "near 0": shade(100) });
    box.replaceChildren(speed, card("Answer", answer, shades));
    let [first, tokens, total, unshown] = [0, 0, 0, 0];
    for await (const event of events(response)) {
      if (event.error) throw new Error(event.error.message);
      const [now, logprob] = [performance.now(), event.logprobs[0] ?? 0];
      [first, tokens, total, unshown] = [first || now, tokens + event.token_ids.length, total + logprob, unshown + logprob];
      // A character may take several tokens, and is shaded by all of them.
      if (event.text) {
        answer.append(token(event.text, unshown));
        unshown = 0;
      }
      const rate = event.timings?.tokens_per_second ?? (1000 * (tokens - 1)) / (now - first);
      const facts = {
        "Tokens a second": Number.isFinite(rate) ? rate.toFixed(1) : "–",
        "First token": `${Math.round(first - sent)} ms`,
        Tokens: event.finish_reason ? `${tokens} (${event.finish_reason})` : tokens,
        Perplexity: tokens ? Math.exp(-total / tokens).toFixed(2) : "–",
      };
      speed.replaceChildren(figures(facts));
    }
  } finally {
    stop.disabled = true;
  }
});
