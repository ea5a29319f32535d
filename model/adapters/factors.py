"""From an adapter's pairs, which go by modules, to factors for each weight as the model holds it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch.nn import functional

from latentserve.kernels.ops import Weight
from latentserve.model.adapters.peft import Pair, Saved
from latentserve.model.layers.mla import Halves
from latentserve.model.weights.source import dequantized
from latentserve.model.weights.specs import Apart, Linear, Need, Stack, fused


def changes(saved: Saved, need: Need, weight: Weight) -> Iterator[tuple[str, Weight, Pair | None]]:
    """For each kernel that may read the weight or a part of it, the change to what that reads."""
    if isinstance(need, Linear) and isinstance(weight, Apart):
        for rows, own in zip(need.parts, weight.weights, strict=True):
            yield "linear", own, _of_linear(saved, replace(need, parts=(rows,), groups=1))
    elif isinstance(need, Linear) and ".embed_tokens" in need.name:
        yield "embed", weight, saved.pair(need.parts[0].module, need.inputs, need.parts[0].outputs, "embed")
    elif isinstance(need, Linear):
        yield "linear", weight, _of_linear(saved, need)
    elif isinstance(need, Stack):
        yield "experts", weight, saved.stacked(need) or _of_each_expert(saved, need)
    elif isinstance(need, Halves) and (pair := _of_linear(saved, need.kv_b)):
        # The absorbed form multiplies queries by the keys' half transposed, so there the factors change places.
        keys, values = pair.up.unflatten(0, (need.shape.heads, -1)).tensor_split([need.shape.nope_width], dim=1)
        yield "project_k_thd", weight.w_k, Pair(keys.mT, pair.down.T)
        yield "project_v_htr", weight.w_v, Pair(pair.down, values)


def side_by_side(pairs: Sequence[Pair | None], outputs: Sequence[int]) -> Pair | None:
    """Of modules that share an input, and have so many outputs, one after the other."""
    if not any(pairs):
        return None
    ups = (pair.up if pair else torch.zeros(count, 0) for pair, count in zip(pairs, outputs, strict=True))
    return Pair(torch.cat([pair.down for pair in pairs if pair]), torch.block_diag(*ups))


def _of_linear(saved: Saved, need: Linear) -> Pair | None:
    if need.gate:  # the model that was trained may fuse two modules that the served file holds apart
        mlp = need.parts[0].module.rpartition(".")[0]
        if pair := saved.pair(f"{mlp}.gate_up_proj", sum(part.outputs for part in need.parts), need.inputs):
            return pair
    modules = {part.module: part.in_all or part.outputs for part in need.parts}
    each = [saved.pair(module, outputs, need.inputs) for module, outputs in modules.items()]
    if not (joined := side_by_side(each, list(modules.values()))):
        return None
    ups = dict(zip(modules, joined.up.split(list(modules.values())), strict=True))
    return Pair(joined.down, dequantized(fused([part.among(ups[part.module]) for part in need.parts], need.groups)))


def _of_each_expert(saved: Saved, need: Stack) -> Pair | None:
    """As saved for a model that has a module for each."""

    def of(expert: int) -> Pair | None:
        pairs = [saved.pair(f"{need.at}.{expert}.{part}", need.outputs, need.inputs) for part in need.parts]
        return side_by_side(pairs, [need.outputs] * len(pairs))

    each = list(map(of, range(need.count)))
    if not (rank := max(len(pair.down) if pair else 0 for pair in each)):
        return None
    none = Pair(torch.zeros(0, need.inputs), torch.zeros(len(need.parts) * need.outputs, 0))
    downs, ups = zip(*(pair or none for pair in each), strict=True)
    return Pair(
        torch.stack([functional.pad(down, (0, 0, 0, rank - len(down))) for down in downs]),
        torch.stack([functional.pad(up, (0, rank - up.shape[1])) for up in ups]),
    )
