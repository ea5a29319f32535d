"""Backends with one planted fault each. `latentserve check --backend tests.service.faults:Name` loads them."""

from dataclasses import replace

import torch

from latentserve.kernels.cpu.backend import CpuBackend


class ClampOffByOne(CpuBackend):
    """A token does not reach its own key."""

    def attend_grouped(self, q_latent, q_rope, cache, batch, *others, **options):
        late = {window: rows + torch.tensor([0, 1]).int() for window, rows in batch.visible_rows.items()}
        return super().attend_grouped(q_latent, q_rope, cache, replace(batch, visible_rows=late), *others, **options)


class ClampNeverStops(CpuBackend):
    """Every result is right, and only the counters can tell."""

    def attend_grouped(self, *operands, **options):
        return CpuBackend(threads=1, clamp=False).attend_grouped(*operands, **options)


class WrongScale(CpuBackend):
    def attend_expanded(self, queries, keys, values, batch, scale, **options):
        return super().attend_expanded(queries, keys, values, batch, scale * 1.05, **options)


class IgnoresAxes(CpuBackend):
    def write_cache(self, kv, norm, rope, positions, slots, cache):
        super().write_cache(kv, norm, replace(rope, axes=rope.axes * 0), positions, slots, cache)


class ReadsUnusedSlots(CpuBackend):
    def attend_grouped(self, q_latent, q_rope, cache, *operands, **options):
        return super().attend_grouped(q_latent, q_rope, cache, *operands, **options) + 0 * cache.sum()


class Raises(CpuBackend):
    def route(self, logits, router):
        raise NotImplementedError("no router yet")
