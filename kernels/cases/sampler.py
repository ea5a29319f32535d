"""Cases for logprobs and sampling."""

import torch
from torch import Tensor

from latentserve.kernels.cases.case import Case, Inputs, case, nbytes
from latentserve.kernels.operands import POINT_UNIT, LogProbs, Places, Samplers

HISTORY = 40  # tokens
ALTERNATIVES = 3
# Each sequence's temperature, top-p, min-p and top-k. The last two also have penalties and a logit bias.
SETTINGS = ((0, 1, 0, 0), (1, 1, 0, 0), (0.8, 0.9, 0, 0), (1.2, 0.95, 0.02, 50), (0, 1, 0, 0))


@case("log_softmax", "rows", compiled_as="log_softmax")
def log_softmax(inputs: Inputs) -> Case:
    logits = inputs.normal(inputs.tokens, inputs.sizes.vocabulary)
    return Case(inputs.call("log_softmax", logits), 2 * nbytes(logits), precision="float32")


@case("sample", "every setting", compiled_as="sample")
def sample(inputs: Inputs) -> Case:
    """The rows take the settings in turn. Every third has a grammar, and every seventh is only scored."""
    vocabulary = inputs.sizes.vocabulary
    num_reqs = len(SETTINGS)
    logits = 3 * inputs.normal(inputs.tokens, vocabulary)  # these are rounded, so some tie
    temperature, top_p, min_p, top_k = logits.new_tensor(SETTINGS).T.contiguous()
    is_processed = (torch.arange(num_reqs, device=inputs.device) >= num_reqs - 2).int()
    likely_tokens = logits[0].topk(9).indices

    def for_all(value: float) -> Tensor:
        return logits.new_full((num_reqs,), value)

    samplers = Samplers(
        temperature=temperature,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=for_all(2),
        presence_penalty=for_all(0.5),
        frequency_penalty=for_all(0.25),
        top_k=top_k.int(),
        prompt_length=for_all(HISTORY // 2).int(),
        penalised=is_processed,
        biased=is_processed,
        history=likely_tokens[inputs.integers(0, 9, num_reqs, HISTORY)].int(),
        bias=inputs.normal(num_reqs, vocabulary),
    )
    rows = torch.arange(inputs.tokens, device=inputs.device).int()
    places = Places(
        seat=(rows + 3) % num_reqs,
        length=HISTORY - rows % 4,
        given=torch.where(rows % 7 == 6, rows % vocabulary, -1),
        alternatives=(rows + 1) % (ALTERNATIVES + 1),
        grammar=torch.where(rows % 3 == 1, rows % 2, -1),
        point=(inputs.integers(0, 2**20, inputs.tokens) * (POINT_UNIT / 2**20)).long(),
        allowed=inputs.integers(-(2**31), 2**31, 2, -(-vocabulary // 32)),
    )
    values = logits.log_softmax(dim=1)
    logprobs = LogProbs(values, logits.argmax(dim=1).int(), values.amax(dim=1))
    return Case(
        inputs.call("sample", logits, logprobs, samplers, places, ALTERNATIVES), nbytes(logits), precision="exact"
    )
