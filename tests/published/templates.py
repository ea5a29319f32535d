"""Try every chat template in a folder on seeded conversations: `python -m tests.published.templates FOLDER`.

Each conversation must render with all its texts in order, and must keep its prompt's beginning as it grows.
"""

import argparse
import random
import re
import sys
import tempfile
from itertools import count
from pathlib import Path

from latentserve.model.chat.chat_format import ChatFormat
from latentserve.model.chat.probing import common_prefix
from latentserve.model.chat.template import ChatError
from latentserve.model.chat.tokenizer import Tokenizer
from tests.model.checkpoints import write_sentencepiece

EFFORTS = [None, None, "none", "minimal", "low", "medium", "high", "xhigh", "max", "unheard_of"]
PROPERTIES = [
    {"type": "string", "description": "A word"},
    {"type": "integer", "enum": [1, 2], "default": 1},
    {"enum": ["a", None], "default": None},
    {"type": ["string", "null"]},
    {"oneOf": [{"type": "number"}, {"type": "array", "items": {}}], "default": [1]},
    {"anyOf": [{"$ref": "#"}, {"type": "null"}]},
    {"type": "array"},
    {"type": "array", "items": True},
    {"type": "object", "properties": {"type": {"type": "boolean"}, "items": {}}},
    {"const": 1, "description": 5},
    True,
]
WORD = re.compile(r"(text|result)\d+w")


class Conversation:
    """Any order of roles, with empty and cut turns, calls and results. Each text is a numbered word."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.numbers = count()
        self.tools = [self._tool(number) for number in range(self.random.choice([0, 1, 3]))]
        self.thinking = self.random.choice([None, True, False])
        self.effort = self.random.choice(EFFORTS)
        self.messages = []
        self.waiting = []
        for _ in range(self.random.randint(1, 10)):
            self.messages.append(self._message())

    def _word(self, kind="text"):
        return f"{kind}{next(self.numbers)}w"

    def _text(self, kind="text"):
        return self.random.choice(["", " "]) if self.random.random() < 0.15 else self._word(kind)

    def _tool(self, number):
        properties = {f"p{index}": schema for index, schema in enumerate(self.random.sample(PROPERTIES, 2))}
        parameters = self.random.choice([{}, *[{"type": "object", "properties": properties}] * 3])
        described = {"description": "It helps."} if self.random.random() < 0.7 else {}
        return {"type": "function", "function": {"name": f"tool{number}w", **described, "parameters": parameters}}

    def _message(self):
        roles = ["system", "user", "user", "assistant", "assistant", "assistant", "tool"]
        role = "tool" if self.waiting and self.random.random() < 0.75 else self.random.choice(roles)
        if role == "tool":
            return self._result()
        message = {"role": role, "content": self._text()}
        if role == "assistant" and self.random.random() < 0.4:
            message["reasoning_content"] = "I wonder."
        if role == "assistant" and self.random.random() < 0.6:
            message["tool_calls"] = [self._call() for _ in range(self.random.choice([1, 1, 2, 3]))]
            message["content"] = self.random.choice(["", message["content"]])
        return message

    def _call(self):
        word = self._word()
        forms = ['{"x": "%s"}', '{"x": "%s"}', '{"x": ["%s", 1.5, null], "y": {}}', '{"x": "%s', '["%s"]']
        id = f"call_{next(self.numbers)}"
        self.waiting.append(id)
        return {"id": id, "function": {"name": "find", "arguments": self.random.choice(forms) % word}}

    def _result(self):
        id = self.waiting.pop(self.random.randrange(len(self.waiting))) if self.waiting else "call_that_was_compacted"
        return {"role": "tool", "tool_call_id": id, "content": self._text("result")}


def prompt_of(dialect, conversation, messages):
    variables = dialect.efforts.variables(conversation.thinking, conversation.effort)
    return dialect.quoting.offsets(dialect.render(messages, conversation.tools, **variables).text)[0]


def words_in(text):
    return [found[0] for found in WORD.finditer(text)]


def problem_with(dialect, conversation):
    """Returns what is wrong with the conversation's prompt, or None."""
    messages = conversation.messages
    try:
        prompt = prompt_of(dialect, conversation, messages)
    except ChatError as error:
        return str(error)
    sent = words_in(repr([(message["content"], message.get("tool_calls")) for message in messages]))
    shown = words_in(prompt)
    if sorted(sent) != sorted(shown):
        return f"lost or repeated: {sorted(set(sent) ^ set(shown)) or shown}"
    if missing := [name for tool in conversation.tools if (name := tool["function"]["name"]) not in prompt]:
        return f"tools are lost: {missing}"
    return _order_problem(messages, sent, shown) or _prefix_problem(dialect, conversation)


def _order_problem(messages, sent, shown):
    """A result may move only among the calls and results next to it, so that it stands with its call."""
    if [word for word in sent if word.startswith("text")] != [word for word in shown if word.startswith("text")]:
        return f"reordered: {shown}"
    barriers = {message["content"] for message in messages if message["role"] != "tool" and "tool_calls" not in message}
    for result in (word for word in sent if word.startswith("result")):
        if barriers & set(sent[: sent.index(result)]) != barriers & set(shown[: shown.index(result)]):
            return f"{result} has moved: {shown}"
    return None


def _prefix_problem(dialect, conversation):
    """After each turn of the user's or the system's, the prompt up to that turn's text must stay as it is.

    Reasoning is left out, since many templates drop it once a later question comes.
    """
    messages = [
        {key: message[key] for key in message if key != "reasoning_content"} for message in conversation.messages
    ]
    whole = _without_moving_parts(prompt_of(dialect, conversation, messages))
    for end, message in enumerate(messages[:-1], start=1):
        if message["role"] in ("user", "system") and message["content"].strip():
            earlier = _without_moving_parts(prompt_of(dialect, conversation, messages[:end]))
            kept = common_prefix(earlier, whole)
            if message["content"] not in kept:
                return f"the prompt of {end} messages changes after {kept[-60:]!r}"
    return None


def _without_moving_parts(prompt):
    """Mistral's older models were trained with their tools before the latest question, wherever that is."""
    return re.sub(r"\[AVAILABLE_TOOLS\].*?\[/AVAILABLE_TOOLS\]", "", prompt)


def problems_with(dialect, seeds):
    return {seed: problem for seed in seeds if (problem := problem_with(dialect, Conversation(seed)))}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="searched for *.jinja")
    parser.add_argument("--conversations", type=int, default=300)
    arguments = parser.parse_args()
    paths = sorted(arguments.folder.rglob("*.jinja"))
    failed = 0
    with tempfile.TemporaryDirectory() as folder:
        write_sentencepiece(Path(folder))
        for path in paths:
            try:
                dialect = ChatFormat(Tokenizer.load(folder, path.read_text()))
            except ChatError as error:
                summary = "not valid"
                problems = {0: str(error)}
            else:
                summary = dialect
                problems = problems_with(dialect, range(arguments.conversations))
            print(f"{'FAIL' if problems else 'ok  '} {path.relative_to(arguments.folder)}: {summary}")
            for seed, problem in list(problems.items())[:2]:
                print(f"     seed {seed}, one of {len(problems)}: {problem}")
            failed += bool(problems)
    print(f"{len(paths) - failed} of {len(paths)} templates pass on {arguments.conversations} conversations.")
    return bool(failed) or not paths


if __name__ == "__main__":
    sys.exit(main())
