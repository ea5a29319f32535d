"""Making speculative decoding repeatable, and giving it draft tokens of a known quality."""

import random

from latentserve.service.engine.grammar.matcher import GrammarCompiler
from latentserve.service.engine.spec_decode.ngram import NgramProposer
from latentserve.service.engine.spec_decode.speculator import StepCostModel

SCHEMA = {
    "type": "object",
    "properties": {"the river through the city": {"enum": ["the Seine", "the other"]}, "n": {"type": "integer"}},
    "required": ["the river through the city", "n"],
    "additionalProperties": False,
}


class FreeRows(StepCostModel):
    """Draft tokens cost nothing."""

    def ratio(self, num_rows, num_plain_rows):
        return 1.0

    def is_worth_recording(self, shape, gain):
        return True


def without_pacing(engine):
    """Give prompts the whole budget, so that what is scheduled does not depend on the clock."""
    engine.pacer.prefill_limit = None
    return engine


def always_speculating(engine):
    """Have an engine run every draft token that is proposed, whatever the clock says."""
    engine.speculator.costs = FreeRows(1)
    engine.speculator._draft_model_cost = lambda: 0.0
    return without_pacing(engine)


def propose_from(monkeypatch, texts, error_rate=0.0, wrong_token=None):
    """Replace the n-gram proposer by one that knows these texts, and gets a share of their tokens wrong on purpose."""
    rng = random.Random(0)

    def propose(self, so_far):
        text = next((text for text in texts if text[: len(so_far)] == so_far), [])
        for token in [*text[len(so_far) :], 5, 6, 7]:
            if rng.random() < error_rate:
                token = wrong_token or (token + 1) % 300
            yield token, 32

    monkeypatch.setattr(NgramProposer, "propose", propose)


def grammar_for(engine):
    """Compile `SCHEMA`, which forces long runs of tokens."""
    from latentserve.service.api.core.structured_outputs import Structure, grammar_source  # not on a bare GPU host

    compiler = GrammarCompiler(engine.tokenizer, engine.decoder.spec.vocab_size, engine.end_tokens)
    structure = Structure.of_schema(SCHEMA, "")
    return compiler.compile(grammar_source(f"start: {structure.rule}", structure), "schema")
