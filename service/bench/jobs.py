"""Real text for timing speculation, as random prompts make greedy answers loop. A job's answer ends when it ends."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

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
class Job:
    description: str
    kind: Literal["copying", "fresh", "other"]
    questions: tuple[str, ...]  # one for each stream
    max_tokens: int = 160
    fields: Mapping[str, Any] = field(default_factory=dict)


EXPLAIN = tuple(f"Explain {topic}." for topic in TOPICS)
JOBS = (
    Job("edit a function", "copying", (f"Rename `tax` to `duty` in this function.\n\n```python\n{FUNCTION}\n```",)),
    Job("proofread", "copying", (f"Correct the spelling and grammar of this text. Change nothing else.\n\n{LETTER}",)),
    Job("reformat", "copying", (f"Rewrite this recipe as a numbered list, in the same words.\n\n{STEPS}",)),
    Job("explain", "fresh", EXPLAIN[1:2]),
    Job("write code", "fresh", ("Write a Python function that merges two sorted lists into one sorted list.",)),
    Job("summarise", "fresh", (f"Summarise this report.\n\n{REPORT}",)),
    Job("explain, at temperature 1", "other", EXPLAIN[2:3], fields={"temperature": 1, "seed": 1}),
    Job("explain, 16 streams", "other", EXPLAIN, max_tokens=96),
)
