"""What the tests of tool calls share: a tool, a way to steer the random model, and a strict Responses client."""

from typing import Literal

import openai
import pydantic
from openai.types.responses import Response, ResponseStreamEvent

from tests.model.templates import MARKS

QUESTION = [{"role": "user", "content": "Where is the river that runs through the capital of France?"}]
IDS = {mark: 300 + index for index, mark in enumerate(MARKS)}
END = 2  # the id of the token that ends an answer
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


class Find(pydantic.BaseModel):
    city: Literal["Paris", "Zürich"]
    near: bool


FIND = openai.pydantic_function_tool(Find)
FLAT = {"type": "function", **FIND["function"]}  # the same tool, as the Responses API has it


def leaning(server, *shunned, **towards):
    """Return a logit_bias against some marks and towards others, and against spelling any letter by letter."""
    bias = {server.answer("/tokenize", prompt="<")["tokens"][0]: -100} | {IDS[mark]: -100 for mark in shunned}
    return bias | {END if name == "end" else IDS[name]: amount for name, amount in towards.items()}


def responses(server, stream, **body):
    """Return the final response, after checking every event and body against the `openai` package's types."""
    answer = server.post("/v1/responses", json=body | {"stream": stream})
    assert answer.status_code == 200, answer.text
    if not stream:
        return Response.model_validate(answer.json())
    events = []
    for number, block in enumerate(answer.text.split("\n\n")[:-1]):
        name_line, data_line = block.splitlines()
        event = EVENT.validate_json(data_line.removeprefix("data: "))
        assert (f"event: {event.type}", event.sequence_number) == (name_line, number)
        events.append(event)
    deltas = [event for event in events if event.type.endswith("delta")]
    for index, item in enumerate(events[-1].response.output):
        text = "".join(event.delta for event in deltas if event.output_index == index)
        assert text == (getattr(item, "arguments", None) or getattr(item, "input", None) or item.content[0].text)
    return events[-1].response
