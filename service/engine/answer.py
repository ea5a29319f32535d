"""Turning a sequence's predictions into its scores, tokens and text, and deciding when it is over."""

from latentserve.model.tokenizer import Tokenizer
from latentserve.service.engine.page_pool import KEPT_ALTERNATIVES
from latentserve.service.engine.request import AnswerError, Event, FinishReason, Request, Token
from latentserve.service.engine.runner import Prediction
from latentserve.service.engine.sampling import Sampler
from latentserve.service.engine.sequence import Sequence
from latentserve.service.engine.text_stream import TextStream


class Answer:
    def __init__(self, request: Request, tokenizer: Tokenizer | None, end_tokens: frozenset[int], room: int) -> None:
        """`room` is how many more tokens the context holds."""
        self.request, self.tokenizer = request, tokenizer
        self.sequence = Sequence(request)
        self.sampler = Sampler(request)
        self.text = TextStream(request.stop)
        self.stop_tokens = {*request.stop_token_ids, *(() if request.ignore_eos else end_tokens)}
        self.max_tokens = min(request.max_tokens, room)
        self.failed = False
        self.at_opening = request.new_text or bool(tokenizer and tokenizer.special_ids.issuperset(request.prompt))

    def take(self, prediction: Prediction) -> Event | None:
        if self.failed:
            return None
        try:
            prediction.check()
            if not self.sequence.scoring:
                return self._advance(prediction)
        except AnswerError as error:
            self.failed = True
            return Event(self.request, finish_reason="error", error=str(error), error_field=error.field)
        alternatives = max(KEPT_ALTERNATIVES, self.request.prompt_logprobs or 0)
        self.sequence.prompt_scores.append(prediction.token(self.request.prompt[prediction.place + 1], alternatives))
        return None

    def _advance(self, prediction: Prediction) -> Event:
        sequence, scores = self.sequence, None
        if not sequence.generated and (wanted := self.request.prompt_logprobs) is not None:
            scores = [Token(id, logprob, top[:wanted]) for id, logprob, top in sequence.prompt_scores]
        token, text, opens = None, "", False
        if self.max_tokens:
            chosen = prediction.best.id if self.sampler.takes_best else self.sampler.choose(prediction.logits())
            token = prediction.token(chosen, self.request.top_logprobs)
            sequence.token_ids.append(chosen)
            if self.tokenizer and chosen not in self.tokenizer.special_ids and chosen not in self.stop_tokens:
                opens, self.at_opening = self.at_opening, False
                text = self.text.push(self.tokenizer.token_bytes(chosen, opens))
        if reason := self._finish_reason(token):
            text += self.text.flush()
        return Event(self.request, token, text, scores, sequence.prefix_hit or 0, reason, opens_text=opens)

    def _finish_reason(self, token: Token | None) -> FinishReason | None:
        matcher = self.sampler.matcher
        if token and (token.id in self.stop_tokens or self.text.stopped or (matcher and matcher.complete)):
            return "stop"
        return "length" if self.sequence.generated >= self.max_tokens else None
