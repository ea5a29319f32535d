"""Timing speculative decoding against our own plain decoding and, optionally, against another server (the peer).

The prompts are real text, as random ones make greedy answers loop, which would flatter any proposer.
"""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from latentserve.service.bench.client import Endpoint, Stream
from latentserve.service.bench.serving import Json, in_alternating_order, ratio_spread

SPECULATIVE = "guessing"  # the report's name for the server with speculative decoding

FUNCTION = '''def summarise_orders(orders, tax_rate):
    """Return the totals for a list of orders."""
    total = 0
    count = 0
    largest = None
    for order in orders:
        if order["status"] == "cancelled":
            continue
        amount = order["price"] * order["quantity"]
        total += amount
        count += 1
        if largest is None or amount > largest:
            largest = amount
    tax = total * tax_rate
    return {"count": count, "total": total, "tax": tax, "largest": largest}'''

LETTER = (
    "Thank you for your letter of last week. We have now looked at the boiler in you're flat, and the engineer found "
    "that the pump had been leaking for several months. It will be replaced on Tuesday morning, between eight and "
    "twelve. Please make sure that somebody is at home to let him in, and that the cupboard in the kitchen are empty. "
    "The water will be turned off for about two hours. If Tuesday does not suit you, please telephone the office befor "
    "Friday, and we will try to find another day. We are sorry for the trouble that this has caused."
)

STEPS = (
    "Heat the oven to 200 degrees and line a tray with baking paper. Rub the butter into the flour until the mixture "
    "looks like fine breadcrumbs. Stir in the sugar, the salt and the dried fruit. Add the milk a little at a time, "
    "until you have a soft dough. Roll the dough out on a floured table and cut it into rounds. Brush the tops with "
    "beaten egg and put them on the tray. Bake for twelve minutes, and leave them to cool on a wire rack."
)

REPORT = (
    "The town council met on Monday to decide the future of the old swimming pool, which has been closed since its "
    "roof was damaged in a storm. Engineers told the meeting that repairs would cost about two million pounds, while a "
    "new pool on the edge of town would cost five million but would be much cheaper to heat. Many residents said that "
    "they could not reach the new site without a car, and the swimming club warned that it had already lost half of "
    "its members. After three hours of debate, the council voted by nine to six to repair the old building, and to put "
    "solar panels on its new roof. Work should begin in the spring and take about a year."
)

TOPICS = (
    *("why the sky is blue", "how vaccines work", "what inflation is", "how a bicycle's gears work"),
    *("why we have seasons", "how bread rises", "what a black hole is", "how bees make honey"),
    *("why the sea is salty", "how a fridge works", "what a prime number is", "how volcanoes form"),
    *("why leaves change colour", "how a compass works", "what an echo is", "how a rainbow forms"),
)


@dataclass(frozen=True)
class Task:
    """Questions whose answers are timed until EOS or `max_tokens`.

    A `copying` answer mostly repeats its prompt, and a `fresh` one does not. `other` tasks are left out of the means.
    """

    description: str
    kind: Literal["copying", "fresh", "other"]
    questions: tuple[str, ...]  # one for each stream
    max_tokens: int = 160
    extra_body: Mapping[str, Any] = field(default_factory=dict)


EXPLAIN = tuple(f"Explain {topic}." for topic in TOPICS)
TASKS = (
    Task("edit a function", "copying", (f"Rename `tax` to `duty` in this function.\n\n```python\n{FUNCTION}\n```",)),
    Task("proofread", "copying", (f"Correct the spelling and grammar of this text. Change nothing else.\n\n{LETTER}",)),
    Task("reformat", "copying", (f"Rewrite this recipe as a numbered list, in the same words.\n\n{STEPS}",)),
    Task("explain", "fresh", EXPLAIN[1:2]),
    Task("write code", "fresh", ("Write a Python function that merges two sorted lists into one sorted list.",)),
    Task("summarise", "fresh", (f"Summarise this report.\n\n{REPORT}",)),
    Task("explain, at temperature 1", "other", EXPLAIN[2:3], extra_body={"temperature": 1, "seed": 1}),
    Task("explain, 16 streams", "other", EXPLAIN, max_tokens=96),
)


def measure(speculative: Endpoint, plain: Endpoint, peer: Endpoint | None, rounds: int) -> Json:
    """Time every task on each server, and give the geometric mean of the speed-ups for copying and fresh tasks."""
    servers = {SPECULATIVE: speculative, "plain": plain}
    if peer:
        servers["peer"] = peer
    results = [_time_task(task, servers, rounds) for task in TASKS]
    means = {}
    for kind in ("copying", "fresh"):
        speed_ups = [result["ratios"]["plain"]["median"] for result in results if result["kind"] == kind]
        means[kind] = statistics.geometric_mean(speed_ups)
    return {"jobs": results, "means": means}


def _time_task(task: Task, servers: dict[str, Endpoint], rounds: int) -> Json:
    chats = [{"messages": [{"role": "user", "content": question}]} for question in task.questions]
    prompts = [servers[SPECULATIVE].post("/tokenize", chat)["tokens"] for chat in chats]
    rates: dict[str, list[float]] = {name: [] for name in servers}
    for round_index in range(rounds):
        for name in in_alternating_order(list(servers), round_index):
            server = replace(servers[name], extra_body={"ignore_eos": False, **task.extra_body})
            rates[name].append(_decode_rate(server.run(prompts, task.max_tokens)))
    return {
        "description": task.description,
        "kind": task.kind,
        "tokens_per_s": {name: statistics.median(rates[name]) for name in servers},
        "ratios": {name: ratio_spread(rates[SPECULATIVE], rates[name]) for name in servers if name != SPECULATIVE},
    }


def _decode_rate(streams: list[Stream]) -> float:
    """Return the tokens a second, after each stream's first."""
    seconds = max(stream.arrivals[-1] for stream in streams) - min(stream.arrivals[0] for stream in streams)
    return sum(stream.num_tokens - 1 for stream in streams) / seconds if seconds else float("nan")
