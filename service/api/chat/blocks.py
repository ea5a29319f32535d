"""An answer as content blocks: its reasoning, its text, and each of its tool calls.

The Messages and Responses APIs both stream one block at a time, with events for its start, its deltas and its end.
"""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from pydantic_core import from_json

from latentserve.model.chat.harmony import parser_for
from latentserve.model.chat.parser import Piece
from latentserve.service.api.chat.conversation import PreparedChat, finish_reason
from latentserve.service.api.chat.tools import new_id
from latentserve.service.api.core.reply import Reply
from latentserve.service.api.core.service import Service
from latentserve.service.api.http.encoding import Json
from latentserve.service.engine.request import Event


@dataclass
class Block:
    kind: str  # reasoning, content or call
    tool_name: str = ""  # of a call
    id: str = field(default_factory=new_id)
    deltas: list[str] = field(default_factory=list)
    closed: bool = False
    cut_short: bool = False  # whether the answer ended in this block with the finish reason `length`

    @property
    def text(self) -> str:
        return "".join(self.deltas)

    @property
    def arguments(self) -> Json:
        """A call's arguments, as far as they have been written."""
        try:
            return from_json(self.text or "{}", allow_partial="trailing-strings", allow_inf_nan=False)
        except ValueError:
            return {}


class BlockReply(Reply):
    """A reply made of content blocks. Without streaming, the same parsing runs and its chunks are dropped."""

    ends_with_done = False

    def __init__(self, service: Service, chat: PreparedChat, stream: bool) -> None:
        super().__init__(service, [chat.request], stream)
        self.completion = self.completions[0]
        self.parser = parser_for(chat.answer_format)
        self.blocks: list[Block] = []
        self.reasoning_tokens = 0

    @abstractmethod
    def block_started(self, block: Block) -> Iterable[Json]:
        """Return the chunks that open a block."""

    @abstractmethod
    def block_delta(self, block: Block, text: str) -> Iterable[Json]:
        """Return the chunks for text that was added to the open block."""

    @abstractmethod
    def block_stopped(self, block: Block) -> Iterable[Json]:
        """Return the chunks that close a block."""

    @abstractmethod
    def body_from_blocks(self) -> Json:
        """Return the response's body, from the blocks that have been parsed."""

    @property
    def finish_reason(self) -> str | None:
        return finish_reason(self.completion, self.parser)

    def full_body(self) -> Json:
        texts = self.completion.pieces
        for count, text in enumerate(texts, start=1):
            for _ in self._parse(text, last=count == len(texts)):
                pass
        return self.body_from_blocks()

    def event_chunks(self, index: int, event: Event) -> Iterable[Json]:
        return self._parse(event.text, last=bool(event.finish_reason))

    def _parse(self, text: str, last: bool) -> Iterator[Json]:
        """Add one token's text to the blocks, and yield the chunks for that."""
        was_reasoning = self.parser.is_reasoning
        pieces = self.parser.read(text, last)
        if was_reasoning or self.parser.is_reasoning:
            self.reasoning_tokens += 1
        if last and not pieces and not self.blocks:
            pieces = [Piece("content", "")]  # even an empty answer has one block
        for kind, piece in pieces:
            if kind == "name":
                yield from self._start_block(Block("call", tool_name=piece))
                continue
            continues_block = bool(self.blocks) and kind in ("arguments", self.blocks[-1].kind)
            if not continues_block:
                yield from self._start_block(Block(kind))
            if piece:
                self.blocks[-1].deltas.append(piece)
                yield from self.block_delta(self.blocks[-1], piece)
        if last:
            yield from self._stop_block(cut_short=self.finish_reason == "length")

    def _start_block(self, block: Block) -> Iterator[Json]:
        yield from self._stop_block(cut_short=False)
        self.blocks.append(block)
        yield from self.block_started(block)

    def _stop_block(self, cut_short: bool) -> Iterator[Json]:
        if self.blocks:
            block = self.blocks[-1]
            block.closed = True
            block.cut_short = cut_short
            yield from self.block_stopped(block)
