"""Compiling requests' grammars, each after a trial has shown that it will end."""

from collections import deque

from anyio.from_thread import check_cancelled

from latentserve.service.api.http.jobs import Job, Lanes
from latentserve.service.engine.engine import Engine
from latentserve.service.engine.errors import RequestError
from latentserve.service.engine.grammar.matcher import Grammar, GrammarCompiler
from latentserve.service.engine.grammar.trial import MAX_BYTES, Trial

# A grammar has a short try and then a long one, in separate lanes, so ordinary ones never wait for a long try.
TRIAL_SECONDS = (0.05, 1.0)
BYTES_PER_SECOND = 2**27  # about what a compiled grammar keeps, for the time that compiling took
FAILURES_KEPT = 64  # so that a client that sends one again is refused at once


class Grammars:
    def __init__(self, engine: Engine | None) -> None:
        """This holds the GIL while it reads the vocabulary, so call it before the server is ready."""
        self.lanes = Lanes(dict.fromkeys(TRIAL_SECONDS, 1))
        self._trials = [Trial(seconds) for seconds in TRIAL_SECONDS]
        self._failures: deque[tuple[str, Trial, str]] = deque(maxlen=FAILURES_KEPT)
        self._compiler: GrammarCompiler | None = None
        self._lack = "the model has none"
        try:
            if engine and engine.tokenizer:
                vocab_size, marks = engine.decoder.spec.vocab_size, engine.chat_format.marks.values()
                self._compiler = GrammarCompiler(engine.tokenizer, vocab_size, engine.end_tokens, marks)
        except ValueError as error:
            self._lack = f"llguidance cannot read the model's: {error}"

    async def compile(self, job: Job, source: str, field: str) -> Grammar:
        if self._compiler is None:
            raise RequestError(field, f"{field} needs a tokenizer, and {self._lack}.")
        for trial in self._trials:
            if compiled := await job.run(self.lanes, trial.seconds, self._attempt, job.owner, trial, source, field):
                grammar, seconds = compiled
                job.hold(int(seconds * BYTES_PER_SECOND))
                return grammar
        raise RequestError(
            field,
            f"The schema in {field} takes over {TRIAL_SECONDS[-1]:g} s or {MAX_BYTES // 2**20} MiB to compile. "
            "Simplify it: many patternProperties, and anyOf within allOf, cost the most.",
            "schema_too_complex",
        )

    def close(self) -> None:
        for trial in self._trials:
            trial.close()

    def _attempt(self, owner: str, trial: Trial, source: str, field: str) -> tuple[Grammar, float] | None:
        assert self._compiler
        if (owner, trial, source) in self._failures.copy():
            return None
        if (seconds := trial.cost(source, check_cancelled)) is None:
            self._failures.append((owner, trial, source))
            return None
        return self._compiler.compile(source, field), seconds
