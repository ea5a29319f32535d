"""Messages, from the protocols in which an assistant's reasoning, text and calls are entries of their own."""

from typing import Any

from latentserve.model.chat.template import Message


class Turns:
    def __init__(self) -> None:
        self._turns: list[Message] = []

    @property
    def messages(self) -> list[Message]:
        return [{"content": ""} | turn for turn in self._turns]

    def add_text(self, role: str, text: str) -> None:
        if role == "assistant":
            self._answer(unless=("content",))["content"] = text
        else:
            self._turns.append({"role": "system" if role == "developer" else role, "content": text})

    def add_reasoning(self, text: str) -> None:
        self._answer(unless=("reasoning_content", "content", "tool_calls"))["reasoning_content"] = text

    def add_call(self, id: str, name: str, arguments: str | dict[str, Any]) -> None:
        call = {"id": id, "function": {"name": name, "arguments": arguments}}
        self._answer().setdefault("tool_calls", []).append(call)

    def add_result(self, id: str, text: str) -> None:
        self._turns.append({"role": "tool", "tool_call_id": id, "content": text})

    def _answer(self, unless: tuple[str, ...] = ()) -> Message:
        """The assistant's last turn or, if that has one of these parts already, a new one."""
        if not self._turns or self._turns[-1]["role"] != "assistant" or self._turns[-1].keys() & set(unless):
            self._turns.append({"role": "assistant"})
        return self._turns[-1]
