"""Turning what was predicted for a sequence into events, with their text, and deciding when it is over."""

from latentserve.model.chat.tokenizer import Tokenizer
from latentserve.service.engine.errors import AnswerError
from latentserve.service.engine.request import Event, FinishReason, Request, Token
from latentserve.service.engine.scheduling.sequence import Sequence
from latentserve.service.engine.text_stream import TextStream


class Answer:
    def __init__(
        self, sequence: Sequence, tokenizer: Tokenizer | None, end_tokens: frozenset[int], fingerprint: str
    ) -> None:
        request: Request = sequence.request
        self.fingerprint = fingerprint
        self.request, self.sequence, self.tokenizer = request, sequence, tokenizer
        self.text = TextStream(request.stop, request.stop_until)
        self.stop_tokens = {*request.stop_token_ids, *(() if request.ignore_eos else end_tokens)}
        self.max_tokens = sequence.left
        self.hidden: set[str] = set()  # special tokens that were spelled only for a stop string to see
        self.told = 0  # of the answer's tokens
        self.at_opening = request.new_text or bool(tokenizer and tokenizer.special_ids.issuperset(request.prompt))

    def take(self, predicted: list[Token], events: list[Event]) -> None:
        """Add an event for each new token. The sequence has advanced, and the new tokens are the last `predicted`.

        Of several, all but the last were guessed.
        """
        new = len(self.sequence.token_ids) - len(self.request.prompt) - self.told
        for index, token in enumerate(predicted[len(predicted) - new :], start=1):
            try:
                events.append(event := self._tell(token, index < new))
            except AnswerError as error:
                events.append(event := self.failure(error))
            if event.finish_reason:
                break

    def failure(self, error: AnswerError) -> Event:
        return Event(self.request, finish_reason="error", error=str(error), error_field=error.field)

    def _tell(self, token: Token, guessed: bool) -> Event:
        request, sequence, scores = self.request, self.sequence, None
        if not self.told and (wanted := request.prompt_logprobs) is not None:
            scores = [Token(id, logprob, top[:wanted]) for id, logprob, top in sequence.prompt_scores]
        if not self.max_tokens:
            return Event(request, None, "", scores, sequence.prefix_hit or 0, "length", fingerprint=self.fingerprint)
        if token.id < 0:
            if sequence.matcher:
                sequence.matcher.check()
            raise AnswerError("logit_bias forbids every token that may come next.", "logit_bias")
        if sequence.matcher:
            sequence.matcher.accept(token.id)
        self.told += 1
        text, opens, stops = "", False, token.id in self.stop_tokens
        if self.tokenizer and not stops:
            if token.id not in self.tokenizer.special_ids or token.id in request.shown:
                opens, self.at_opening = self.at_opening, False
                text = self.text.push(self.tokenizer.token_bytes(token.id, opens))
            elif (name := self.tokenizer.token_bytes(token.id).decode()) and any(name in stop for stop in request.stop):
                text = self.text.push(name.encode())
                self.hidden.add(name)
        reason: FinishReason | None = None
        if stops or self.text.stopped or (sequence.matcher and sequence.matcher.complete):
            reason = "stop"
        elif self.told >= self.max_tokens:
            reason = "length"
        if reason:
            text += self.text.flush()
        for name in self.hidden:
            text = text.replace(name, "")
        facts = opens, guessed, self.fingerprint, self.text.stopped
        return Event(request, token, text, scores, sequence.prefix_hit or 0, reason, None, None, *facts)
