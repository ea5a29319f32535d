"""Reference kernels for logprobs and sampling, one row at a time."""

import math

import torch
from torch import Tensor

from latentserve.kernels.dispatch import implements
from latentserve.kernels.operands import MASS_UNIT, POINT_UNIT, LogProbs, Places, Samplers
from latentserve.kernels.ops import Ops


@implements(Ops.log_softmax)
def log_softmax(logits: Tensor, out: LogProbs) -> None:
    out.best.copy_(logits.argmax(dim=-1))
    values = logits.log_softmax(dim=-1)
    out.values.copy_(values)
    out.best_values.copy_(values.amax(dim=-1))


@implements(Ops.sample)
def sample(logits: Tensor, logprobs: LogProbs, samplers: Samplers, places: Places, most: int, out: Tensor) -> None:
    ids = torch.full((len(logits), 1 + most), -1, device=logits.device)
    for row, (given, count) in enumerate(zip(places.given.tolist(), places.alternatives.tolist(), strict=True)):
        if logprobs.best_values[row].isnan():
            ids[row, 0] = logprobs.best[row]
            continue
        ids[row, 0] = given if given >= 0 else _sample_row(logits[row], samplers, places, row)
        if count := min(count, most, logits.shape[1]):
            ids[row, 1 : 1 + count] = _ranked(logprobs.values[row])[:count].sort().values
    values = logprobs.values.gather(1, ids.clamp(min=0)).float().masked_fill(ids < 0, 0)
    out.copy_(torch.stack([ids.int(), values.view(torch.int32)], dim=2))


def _ranked(values: Tensor) -> Tensor:
    """Return the indices from the largest value to the smallest, with ties to the lower index."""
    return values.argsort(descending=True, stable=True)


def _sample_row(logits: Tensor, samplers: Samplers, places: Places, row: int) -> int:
    """Return the sampled token, or -1 if none is allowed."""
    req_index = int(places.seat[row])
    logits = _processed(logits, samplers, places, row)
    if logits.max() == -math.inf:
        return -1
    if not (temperature := samplers.temperature[req_index]):
        return int(logits.argmax())
    masses = (((logits - logits.max()) / temperature).exp() * MASS_UNIT).long()
    order = _ranked(logits)
    if top_k := int(samplers.top_k[req_index]):
        masses[order[top_k:]] = 0
    if (top_p := float(samplers.top_p[req_index])) < 1:
        wanted = math.ceil(int(masses.sum()) * top_p)
        num_kept = int(torch.searchsorted(masses[order].cumsum(0), wanted)) + 1
        masses[order[num_kept:]] = 0
    masses[masses < int(float(samplers.min_p[req_index]) * MASS_UNIT)] = 0
    total = int(masses.sum())
    point = min(int(total * (int(places.point[row]) / POINT_UNIT)), total - 1)
    return int(torch.searchsorted(masses.cumsum(0), point, right=True))


def _processed(logits: Tensor, samplers: Samplers, places: Places, row: int) -> Tensor:
    """Apply the logit bias, the penalties and the grammar's bitmask."""
    req_index = int(places.seat[row])
    if samplers.biased[req_index]:
        logits = logits + samplers.bias[req_index]
    if samplers.penalised[req_index]:
        history = samplers.history[req_index, : int(places.length[row])]
        seen = history.bincount(minlength=len(logits)) > 0
        repetition = samplers.repetition_penalty[req_index]
        logits = torch.where(seen, torch.where(logits > 0, logits / repetition, logits * repetition), logits)
        counts = history[int(samplers.prompt_length[req_index]) :].bincount(minlength=len(logits))
        penalty = samplers.presence_penalty[req_index] + samplers.frequency_penalty[req_index] * counts
        logits = logits - penalty * (counts > 0)
    if (grammar := int(places.grammar[row])) >= 0:
        tokens = torch.arange(len(logits), device=logits.device)
        allowed = (places.allowed[grammar, tokens // 32] >> tokens % 32) & 1
        logits = logits.masked_fill(allowed == 0, -math.inf)
    return logits
