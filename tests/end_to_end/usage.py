"""A request for each route that uses tokens, and the tokens that answers, metrics and the log say were used."""

import json
from collections import Counter

from prometheus_client.parser import text_string_to_metric_families

KINDS = ("prompt", "cached", "completion")


def generating_requests(text, max_tokens):
    """A body for each route that can stream."""
    chat = {"messages": [{"role": "user", "content": text}], "max_tokens": max_tokens}
    return {
        "/generate": {"prompt": text, "max_tokens": max_tokens},
        "/v1/completions": {"prompt": [text, text[::-1]], "max_tokens": max_tokens, "n": 2},
        "/v1/chat/completions": chat | {"n": 3},
        "/v1/responses": {"input": text, "max_output_tokens": max_tokens},
        "/v1/messages": chat,
        "/infill": {"input_prefix": text, "input_suffix": "\n", "n_predict": max_tokens},
    }


def other_requests(text):
    return {
        "/score": {"prompt": text, "candidates": [" yes", " no"]},
        "/v1/embeddings": {"input": [text, "A river"]},
        "/v1/rerank": {"query": "A river", "documents": [text, "It rains."]},
    }


def streamed(route, body):
    """The body, asking for a stream that ends with its usage."""
    is_openai = route.endswith("completions")
    return body | {"stream": True} | ({"stream_options": {"include_usage": True}} if is_openai else {})


def last_message(response_text):
    """A response's JSON or, from a stream, that of the last event with something to say."""
    events = [line.removeprefix("data: ") for line in response_text.split("\n") if line.startswith("data: {")]
    messages = [json.loads(event) for event in events or [response_text]]
    last = [message for message in messages if message.get("type") != "message_stop"][-1]
    return last.get("response", last)


def answered_tokens(route, message):
    """The tokens of each kind that an answer reports, in its protocol's words."""
    usage = message.get("usage", message)
    match route:
        case "/generate" | "/score":
            counts = usage["prompt_tokens"], usage["cached_tokens"], usage["completion_tokens"]
        case "/v1/completions" | "/v1/chat/completions":
            counts = usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"], usage["completion_tokens"]
        case "/v1/responses":
            counts = usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"], usage["output_tokens"]
        case "/v1/messages":
            cached = usage["cache_read_input_tokens"]
            counts = usage["input_tokens"] + cached, cached, usage["output_tokens"]
        case "/infill":
            counts = usage["tokens_evaluated"], usage["tokens_cached"], usage["tokens_predicted"]
        case "/v1/embeddings" | "/v1/rerank":
            counts = usage["total_tokens"], 0, 0
    return Counter(dict(zip(KINDS, counts, strict=True)))


def logged_tokens(fields):
    return Counter({kind: fields.get(f"{kind}_tokens", 0) for kind in KINDS})


def counted_tokens(client, **labels):
    """The tokens of each kind in `latentserve_tokens_total`, over the series that have these labels."""
    counts = Counter()
    for family in text_string_to_metric_families(client.get("/metrics").text):
        for sample in family.samples:
            if sample.name == "latentserve_tokens_total" and labels.items() <= sample.labels.items():
                counts[sample.labels["kind"]] += int(sample.value)
    return counts
