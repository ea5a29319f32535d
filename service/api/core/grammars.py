"""Compiling requests' grammars. Each is first compiled in a child process, as a `Trial` with time and memory limits."""

from collections import deque

from anyio.from_thread import check_cancelled

from latentserve.service.api.http.jobs import Job, ThreadLanes
from latentserve.service.engine.engine import Engine
from latentserve.service.engine.errors import RequestError
from latentserve.service.engine.grammar.matcher import Grammar, GrammarCompiler
from latentserve.service.engine.grammar.trial import MAX_BYTES, Trial

# A grammar gets a short trial and, only if it fails that, a long one. Each has its own lane, so an ordinary grammar
# never waits behind a slow one.
TRIAL_SECONDS = (0.05, 1.0)
BYTES_PER_SECOND = 2**27  # about the memory that a compiled grammar keeps, for each second that compiling took
FAILURES_KEPT = 64  # so that a client that sends a failed grammar again is refused at once


class Grammars:
    """The server's grammar compiler.

    The constructor holds the GIL while it reads the vocabulary, so call it before the server becomes ready.
    """

    def __init__(self, engine: Engine | None) -> None:
        self.lanes = ThreadLanes(dict.fromkeys(TRIAL_SECONDS, 1))
        self._trials = [Trial(seconds) for seconds in TRIAL_SECONDS]
        self._failures: deque[tuple[str, Trial, str]] = deque(maxlen=FAILURES_KEPT)
        self._compiler: GrammarCompiler | None = None
        self._why_no_compiler = "the model has none"
        if engine and engine.tokenizer:
            try:
                vocab_size = engine.decoder.spec.vocab_size
                marks = engine.chat_format.marker_tokens.values()
                self._compiler = GrammarCompiler(engine.tokenizer, vocab_size, engine.end_tokens, marks)
            except ValueError as error:
                self._why_no_compiler = f"llguidance cannot read the model's: {error}"

    async def compile(self, job: Job, source: str, field: str) -> Grammar:
        """Compile what `grammar_source` returned, and charge the job for it. Errors blame the request's `field`."""
        if self._compiler is None:
            raise RequestError(field, f"{field} needs a tokenizer, and {self._why_no_compiler}.")
        for trial in self._trials:
            compiled = await job.run(self.lanes, trial.seconds, self._try_compile, job.owner, trial, source, field)
            if compiled:
                grammar, seconds = compiled
                job.charge(int(seconds * BYTES_PER_SECOND))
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

    def _try_compile(self, owner: str, trial: Trial, source: str, field: str) -> tuple[Grammar, float] | None:
        """Return the grammar and the seconds that its trial took, or None if it exceeded the trial's limits."""
        assert self._compiler
        attempt = (owner, trial, source)
        if attempt in self._failures.copy():  # the other lane's thread may be appending
            return None
        seconds = trial.cost(source, check_cancelled)
        if seconds is None:
            self._failures.append(attempt)
            return None
        return self._compiler.compile(source, field), seconds
