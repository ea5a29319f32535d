"""The part of a model that one process holds, and the other processes that hold the rest."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from latentserve.model.spec import ModelSpec

LAYER = re.compile(r"model\.layers\.(\d+)\.")


@dataclass(frozen=True)
class ModelPart:
    layers: range
    has_embedding: bool
    has_lm_head: bool

    @classmethod
    def whole(cls, spec: ModelSpec) -> "ModelPart":
        """The whole."""
        return cls(spec.layer_indices, has_embedding=True, has_lm_head=True)

    def __str__(self) -> str:
        layers = [f"layers {self.layers[0]} to {self.layers[-1]}"] if self.layers else []
        return " and ".join([*["the embedding"] * self.has_embedding, *layers, *["the head"] * self.has_lm_head])

    def holds(self, spec: ModelSpec, name: str) -> bool:
        """Whether a tensor of this name is its to use, or to refuse."""
        if found := LAYER.match(name):
            return min(int(found[1]), len(spec.layers) - 1) in self.layers
        if name.startswith("model.embed_tokens."):
            return self.has_embedding or (self.has_lm_head and spec.tied_head)
        return self.has_lm_head if name.startswith(("model.norm.", "lm_head.")) else self.has_embedding


class PipelineGroup:
    """The processes that load a model between them, each through the same calls. This one is alone."""

    rank, count = 0, 1

    def gather(self, value: Any) -> list[Any]:
        """Every one's value, by rank."""
        return [value]

    @contextmanager
    def together(self) -> Iterator[None]:
        """What fails on one, in this block, fails on all."""
        yield


SINGLE_PROCESS = PipelineGroup()
