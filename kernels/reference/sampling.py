"""Choosing tokens in plain torch, one row at a time."""

import math

import torch
from torch import Tensor

from latentserve.kernels.operands import MASS_UNIT, POINT_UNIT, LogProbs, Places, Samplers


def sample(logits: Tensor, logprobs: LogProbs, samplers: Samplers, places: Places, most: int) -> Tensor:
    ids = torch.full((len(logits), 1 + most), -1, device=logits.device)
    for row, (given, count) in enumerate(zip(places.given.tolist(), places.alternatives.tolist(), strict=True)):
        if logprobs.best_values[row].isnan():
            ids[row, 0] = logprobs.best[row]
            continue
        ids[row, 0] = given if given >= 0 else _choose(logits[row], samplers, places, row)
        if count := min(count, most, logits.shape[1]):
            ids[row, 1 : 1 + count] = _ranked(logprobs.values[row])[:count].sort().values
    values = logprobs.values.gather(1, ids.clamp(min=0)).float().masked_fill(ids < 0, 0)
    return torch.stack([ids.int(), values.view(torch.int32)], dim=2)


def _ranked(values: Tensor) -> Tensor:
    return values.argsort(descending=True, stable=True)


def _choose(logits: Tensor, samplers: Samplers, places: Places, row: int) -> int:
    seat, logits = int(places.seat[row]), _adjusted(logits, samplers, places, row)
    if logits.max() == -math.inf:
        return -1
    if not (temperature := samplers.temperature[seat]):
        return int(logits.argmax())
    masses, order = (((logits - logits.max()) / temperature).exp() * MASS_UNIT).long(), _ranked(logits)
    if top_k := int(samplers.top_k[seat]):
        masses[order[top_k:]] = 0
    if (top_p := float(samplers.top_p[seat])) < 1:
        wanted = math.ceil(int(masses.sum()) * top_p)
        masses[order[int(torch.searchsorted(masses[order].cumsum(0), wanted)) + 1 :]] = 0
    masses[masses < int(float(samplers.min_p[seat]) * MASS_UNIT)] = 0
    total = int(masses.sum())
    point = min(int(total * (int(places.point[row]) / POINT_UNIT)), total - 1)
    return int(torch.searchsorted(masses.cumsum(0), point, right=True))


def _adjusted(logits: Tensor, samplers: Samplers, places: Places, row: int) -> Tensor:
    seat, tokens = int(places.seat[row]), torch.arange(len(logits), device=logits.device)
    if samplers.biased[seat]:
        logits = logits + samplers.bias[seat]
    if samplers.penalised[seat]:
        history, penalty = samplers.history[seat, : int(places.length[row])], samplers.repetition_penalty[seat]
        seen = history.bincount(minlength=len(logits)) > 0
        times = history[int(samplers.prompt_length[seat]) :].bincount(minlength=len(logits))
        logits = torch.where(seen, torch.where(logits > 0, logits / penalty, logits * penalty), logits)
        logits = logits - (samplers.presence_penalty[seat] + samplers.frequency_penalty[seat] * times) * (times > 0)
    if (grammar := int(places.grammar[row])) >= 0:
        logits = logits.masked_fill((places.allowed[grammar, tokens // 32] >> tokens % 32) & 1 == 0, -math.inf)
    return logits
