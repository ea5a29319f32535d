"""From sampled tokens to a request's events: incremental detokenization, stop strings, and when an answer ends."""

import codecs
from collections import deque
from collections.abc import Collection, Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from latentserve.model.chat.tokenizer import Tokenizer
from latentserve.service.engine.errors import AnswerError
from latentserve.service.engine.request import Event, FinishReason, OutputName, Token
from latentserve.service.engine.sequence import Sequence

MAX_MARKER_LENGTH = 64  # characters, in one of a request's `stop_until`


class OutputProcessor:
    """Makes the events of one request."""

    def __init__(
        self, sequence: Sequence, tokenizer: Tokenizer | None, end_tokens: frozenset[int], fingerprint: str
    ) -> None:
        request = sequence.request
        self.request = request
        self.sequence = sequence
        self.tokenizer = tokenizer
        self.fingerprint = fingerprint
        self.text = TextStream(request.stop, request.stop_until)
        self.stop_token_ids = {*request.stop_token_ids, *(() if request.ignore_eos else end_tokens)}
        self.max_tokens = sequence.num_remaining_tokens
        self.num_output_tokens = 0
        self.buffer = OutputBuffer(sequence) if request.row_outputs or request.return_prompt_ranks else None
        self._hidden_texts: set[str] = set()  # special tokens' texts, decoded only to match stop strings
        prompt_has_no_text = bool(tokenizer and tokenizer.special_ids.issuperset(request.prompt))
        self._at_text_start = request.new_text or prompt_has_no_text

    def process(self, predicted: list[Token], events: list[Event]) -> None:
        """Append an event for each new token.

        The new tokens are at the end of `predicted`, after any prompt scores, and the sequence has them already. If
        there are several, all but the last are accepted draft tokens.
        """
        num_new = len(self.sequence.token_ids) - self.sequence.num_prompt_tokens - self.num_output_tokens
        for count, token in enumerate(predicted[len(predicted) - num_new :], start=1):
            try:
                event = self._event_for(token, was_drafted=count < num_new)
            except AnswerError as error:
                event = self.failure(error)
            events.append(event)
            if event.finish_reason:
                break

    def failure(self, error: AnswerError) -> Event:
        return Event(self.request, finish_reason="error", error=str(error), error_field=error.field)

    def _event_for(self, token: Token, was_drafted: bool) -> Event:
        prompt_scores = None if self.num_output_tokens else self._prompt_scores()
        cached_tokens = self.sequence.num_cached_tokens or 0
        outputs = self.buffer.take() if self.buffer else None
        if not self.max_tokens:
            return Event(
                self.request,
                None,
                "",
                prompt_scores,
                cached_tokens,
                "length",
                fingerprint=self.fingerprint,
                outputs=outputs,
            )

        matcher = self.sequence.matcher
        if token.id < 0:  # no token was allowed
            if matcher:
                matcher.check()
            raise AnswerError("logit_bias forbids every token that may come next.", "logit_bias")
        if matcher:
            matcher.accept(token.id)
        self.num_output_tokens += 1

        was_at_text_start = self._at_text_start
        is_stop_token = token.id in self.stop_token_ids
        text = self._detokenize(self.tokenizer, token.id) if self.tokenizer and not is_stop_token else ""
        finish_reason: FinishReason | None = None
        if is_stop_token or self.text.stopped or (matcher and matcher.complete):
            finish_reason = "stop"
        elif self.num_output_tokens >= self.max_tokens:
            finish_reason = "length"
        if finish_reason:
            text += self.text.flush()
        for hidden in self._hidden_texts:
            text = text.replace(hidden, "")
        return Event(
            self.request,
            token,
            text,
            prompt_scores,
            cached_tokens,
            finish_reason,
            opens_text=was_at_text_start and not self._at_text_start,
            guessed=was_drafted,
            fingerprint=self.fingerprint,
            stop=self.text.stopped,
            outputs=outputs,
        )

    def _prompt_scores(self) -> list[Token] | None:
        num_top = self.request.prompt_logprobs
        if num_top is None:
            return None
        return [Token(token.id, token.logprob, token.top[:num_top]) for token in self.sequence.prompt_scores]

    def _detokenize(self, tokenizer: Tokenizer, token_id: int) -> str:
        """Return the text that can be streamed after this token. A special token adds none unless it is `shown`."""
        if token_id not in tokenizer.special_ids or token_id in self.request.shown:
            data = tokenizer.token_bytes(token_id, self._at_text_start)
            self._at_text_start = False
            if self.num_output_tokens == 1:
                data = data.removeprefix(self.request.withheld.encode())
            return self.text.push(data)
        spelling = tokenizer.token_bytes(token_id).decode()
        if spelling and any(spelling in stop for stop in self.request.stop):
            self._hidden_texts.add(spelling)
            return self.text.push(spelling.encode())
        return ""


class OutputBuffer:
    """Keeps a request's hidden states, logits and ranks, from the steps that compute them until their events."""

    def __init__(self, sequence: Sequence) -> None:
        self._sequence = sequence
        self._num_ranks = 0
        # The outputs of each event to come. The prompt's are filled in place, so that no step has to join them all.
        self._upcoming = deque[dict[OutputName, NDArray]]([{}])

    def add(self, outputs: Mapping[OutputName, NDArray], num_computed_tokens: int) -> None:
        """Take a step's outputs, after which so many tokens are computed. Later rows are of rejected draft tokens."""
        sequence = self._sequence
        num_prompt_tokens = sequence.num_prompt_tokens
        if "prompt_ranks" in outputs:
            self._fill("prompt_ranks", outputs["prompt_ranks"], self._num_ranks, num_prompt_tokens - 1)
            self._num_ranks += len(outputs["prompt_ranks"])
        rows = {name: array for name, array in outputs.items() if name != "prompt_ranks"}
        if not rows:
            return
        start = sequence.next_output_row
        if start < num_prompt_tokens:
            for name, array in rows.items():
                self._fill(name, array[: num_prompt_tokens - start], start, num_prompt_tokens)
        for index in range(max(start, num_prompt_tokens), num_computed_tokens):
            self._upcoming.append({name: array[[index - start]] for name, array in rows.items()})
        sequence.next_output_row = num_computed_tokens

    def take(self) -> dict[OutputName, Tensor] | None:
        """Return the outputs of the next event."""
        if not self._upcoming:
            return None
        return {name: torch.from_numpy(array) for name, array in self._upcoming.popleft().items()}

    def _fill(self, name: OutputName, rows: NDArray, start: int, length: int) -> None:
        """Write rows into the prompt's output of this name, which has `length` in all."""
        prompt_outputs = self._upcoming[0]
        if len(rows) == length:
            prompt_outputs[name] = rows
            return
        if name not in prompt_outputs:
            prompt_outputs[name] = np.empty((length, *rows.shape[1:]), rows.dtype)
        prompt_outputs[name][start : start + len(rows)] = rows


class TextStream:
    """Turns tokens' bytes into text, holding back half a character and whatever may become a stop string."""

    def __init__(self, stops: Collection[str], stop_until: Collection[str] = ()) -> None:
        """No stop string counts once one of `stop_until` has been written."""
        self.stops = stops
        self.stop_until = stop_until
        self.stopped: str | None = None  # the stop string that ended the text
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self._recent = ""  # the end of the text before `_held`, where one of `stop_until` may have begun

    def push(self, data: bytes) -> str:
        """Take more bytes, and return the text that is now certain."""
        text = self._held + self._decoder.decode(data)
        # The stop that ends first wins, so the result does not depend on how the text is cut into tokens.
        matches = [(start + len(stop), start) for stop in self.stops if (start := text.find(stop)) >= 0]
        stop_end, stop_start = min(matches, default=(len(text), len(text)))
        if any(marker in self._recent + text[:stop_end] for marker in self.stop_until):
            self.stops = ()
            self.stop_until = ()
        elif matches:
            self._held = ""
            self.stopped = text[stop_start:stop_end]
            return text[:stop_start]
        num_certain = self._count_certain(text)
        self._held = text[num_certain:]
        self._recent = (self._recent + text[:num_certain])[-MAX_MARKER_LENGTH:]
        return text[:num_certain]

    def flush(self) -> str:
        """Return the text that is held back, at the end. A character that was cut short is dropped."""
        text = self._held
        self._held = ""
        return text

    def _count_certain(self, text: str) -> int:
        """Count the characters that come before the longest suffix of `text` that is a prefix of a stop string."""
        for start in range(len(text) if self.stops else 0):
            suffix = text[start:]
            if any(stop.startswith(suffix) for stop in self.stops):
                return start
        return len(text)
