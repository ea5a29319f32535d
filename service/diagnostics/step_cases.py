"""Cases for the kernels at a step's two ends: laying out its batch, and choosing its tokens."""

import torch
from torch import Tensor

from latentserve.kernels.masks import FOREVER
from latentserve.kernels.operands import POINT_UNIT, LogProbs, Places, Samplers, Seats
from latentserve.service.diagnostics.case import Case, size
from latentserve.service.diagnostics.dense_cases import VOCABULARY
from latentserve.service.diagnostics.inputs import PAGE, Inputs
from latentserve.service.diagnostics.twin import Call

HISTORY, ALTERNATIVES = 40, 3
# Each seat's temperature, top-p, min-p and top-k. The last two also have penalties and a bias.
SETTINGS = ((0, 1, 0, 0), (1, 1, 0, 0), (0.8, 0.9, 0, 0), (1.2, 0.95, 0.02, 50), (0, 1, 0, 0))


def lay_out(given: Inputs) -> Case:
    """Under a layer's window, with seats that are causal, windowed and given their rows, in turn."""
    batch, count = given.batch(window=37), len(given.lengths)
    keys = max(batch.kv_lens)
    kind = torch.arange(count, device=given.backend.device).int() % 3
    seats = Seats(
        pages=given.integers(0, 1000, count, -(-keys // PAGE)),
        read_only=given.integers(0, keys + 1, count),
        window=torch.where(kind == 1, 9, FOREVER).int(),
        sinks=2 * (kind == 1).int(),
        mask_length=keys // 2 * (kind != 1).int(),
        mask_rows=given.integers(0, keys + 1, count, keys, 2),
    )
    call = Call.of(given.backend, "lay_out", seats, torch.arange(count, device=kind.device).int().flip(0), batch)
    return Case(call, size(*batch.tensors()), precision="exact")


def sample(given: Inputs) -> Case:
    """Rows take the settings in turn. Every third has a grammar, and every seventh is only scored."""
    logits, seats = 3 * given.normal(given.tokens, VOCABULARY), len(SETTINGS)  # rounded, so some tie
    rows, values = torch.arange(given.tokens, device=logits.device).int(), logits.log_softmax(dim=1)
    temperature, top_p, min_p, top_k = logits.new_tensor(SETTINGS).T.contiguous()
    adjusted = (torch.arange(seats, device=logits.device) >= seats - 2).int()

    def each(value: float) -> Tensor:
        return logits.new_full((seats,), value)

    samplers = Samplers(
        *(temperature, top_p, min_p, each(2), each(0.5), each(0.25)),
        *(top_k.int(), each(HISTORY // 2).int(), adjusted, adjusted),
        *(logits[0].topk(9).indices[given.integers(0, 9, seats, HISTORY)].int(), given.normal(seats, VOCABULARY)),
    )
    places = Places(
        seat=(rows + 3) % seats,
        length=HISTORY - rows % 4,
        given=torch.where(rows % 7 == 6, rows % VOCABULARY, -1),
        alternatives=(rows + 1) % (ALTERNATIVES + 1),
        grammar=torch.where(rows % 3 == 1, rows % 2, -1),
        point=(given.integers(0, 2**20, given.tokens) * (POINT_UNIT / 2**20)).long(),
        allowed=given.integers(-(2**31), 2**31, 2, -(-VOCABULARY // 32)),
    )
    logprobs = LogProbs(values, logits.argmax(dim=1).int(), values.amax(dim=1))
    call = Call.of(given.backend, "sample", logits, logprobs, samplers, places, ALTERNATIVES)
    return Case(call, size(logits), precision="exact")
