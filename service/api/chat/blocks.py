"""An answer as blocks that open, grow and close in turn: its reasoning, its text, and each of its calls."""

from abc import abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from pydantic_core import from_json

from latentserve.model.chat.harmony import reader_for
from latentserve.model.chat.reader import Piece
from latentserve.service.api.chat.conversation import Conversation, finish_reason
from latentserve.service.api.chat.tools import new_id
from latentserve.service.api.core.reply import Json, Reply
from latentserve.service.api.core.service import Service
from latentserve.service.engine.request import Event


@dataclass
class Block:
    kind: str  # reasoning, content or call
    name: str  # of a call's tool
    id: str = field(default_factory=lambda: new_id(""))
    texts: list[str] = field(default_factory=list)
    closed: bool = False
    cut_short: bool = False

    @property
    def text(self) -> str:
        return "".join(self.texts)

    @property
    def arguments(self) -> Json:
        """Those of a call, as far as they were written."""
        try:
            return from_json(self.text or "{}", allow_partial="trailing-strings", allow_inf_nan=False)
        except ValueError:
            return {}


class BlockReply(Reply):
    """A whole answer is read in the same way as a stream, with the events dropped."""

    ends_with_done = False

    def __init__(self, service: Service, conversation: Conversation, stream: bool) -> None:
        super().__init__(service, [conversation.request], stream)
        self.completion, self.reader = self.completions[0], reader_for(conversation.form)
        self.blocks: list[Block] = []
        self.reasoning_tokens = 0

    @abstractmethod
    def opened(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def grown(self, block: Block, text: str) -> Iterable[Json]: ...

    @abstractmethod
    def closed(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def finished(self) -> Json:
        """The body, once every block has closed."""

    @property
    def finish_reason(self) -> str | None:
        return finish_reason(self.completion, self.reader)

    def whole(self) -> Json:
        for index, text in enumerate(self.completion.pieces, start=1):
            deque(self._read(text, last=index == len(self.completion.pieces)), maxlen=0)
        return self.finished()

    def chunks(self, index: int, event: Event) -> Iterable[Json]:
        return self._read(event.text, last=bool(event.finish_reason))

    def _read(self, text: str, last: bool) -> Iterator[Json]:
        was_reasoning, pieces = self.reader.is_reasoning, self.reader.read(text, last)
        self.reasoning_tokens += was_reasoning or self.reader.is_reasoning
        for kind, piece in [Piece("content", "")] if last and not pieces and not self.blocks else pieces:
            if kind == "name" or not self.blocks or kind not in ("arguments", self.blocks[-1].kind):
                yield from self._close(cut_short=False)
                self.blocks.append(Block("call", piece) if kind == "name" else Block(kind, ""))
                yield from self.opened(self.blocks[-1])
            if kind != "name" and piece:
                self.blocks[-1].texts.append(piece)
                yield from self.grown(self.blocks[-1], piece)
        if last:
            yield from self._close(cut_short=self.finish_reason == "length")

    def _close(self, cut_short: bool) -> Iterator[Json]:
        for block in self.blocks[-1:]:
            block.closed, block.cut_short = True, cut_short
            yield from self.closed(block)
