"""Tokens that a mask ties together, where they are more than a step's budget. Other steps come between their pieces."""

from collections.abc import Generator

from latentserve.kernels.operands import Places
from latentserve.model.layers.layerwise import run_layerwise, split_batch
from latentserve.model.layers.residual import HiddenStates
from latentserve.service.engine.request import Token
from latentserve.service.engine.step.inputs import Step
from latentserve.service.engine.step.plan import Plan
from latentserve.service.engine.step.runner import Runner

PIECE = 32  # times the backend's free rows: enough to repay reading a layer's weights


class Tie:
    def __init__(self, runner: Runner, plan: Plan) -> None:
        self.runner, (self.passes, step) = runner, runner.prepare(plan, may_pad=False)
        places = Places(**{name: own.clone() for name, own in vars(step.places).items()})
        copies = step.token_ids.clone(), step.batch.copied(), step.rows.clone(), places  # the next step overwrites them
        self.step = Step(*copies, step.most_alternatives)
        self._work = self._pieces(None) if self.passes.decoder.part.has_embedding else None

    def advance(self, budget: float, arriving: HiddenStates | None = None) -> HiddenStates | list[Token] | None:
        """Do about as much as `budget` prompt tokens take. None, but for once what `Runner.run` gives."""
        self._work = self._pieces(arriving) if arriving else self._work
        try:
            while self._work and (budget := budget - next(self._work)) > 0:
                pass
        except StopIteration as end:
            self._work = None
            return end.value
        return None

    def _pieces(self, arriving: HiddenStates | None) -> Generator[float, None, HiddenStates | list[Token]]:
        """After each, its work: in tokens through the whole model."""
        decoder, flows, pieces = self.passes.decoder, [], []
        for rows, batch in split_batch(self.step.batch, PIECE * decoder.backend.free_rows):
            pieces.append((backend := decoder.acting(batch.adapters), batch))
            flows.append(arriving.rows(rows) if arriving else decoder.ends.embed(backend, self.step.token_ids[rows]))
        for work in run_layerwise(zip(decoder.layers, self.passes.cache, strict=True), pieces, flows):
            yield work / len(decoder.spec.layers)
        if not decoder.part.has_lm_head:
            return HiddenStates.joined(flows)
        predicted = []
        for some in self.runner.predict(self.passes, self.step, HiddenStates.joined(flows)):
            predicted += some
            yield len(some)
        return predicted
