"""The model's side of pipeline parallelism: the part that one stage holds, and the stages that load the rest."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from latentserve.model.spec import ModelSpec

LAYER_PREFIX = re.compile(r"model\.layers\.(\d+)\.")


@dataclass(frozen=True)
class ModelPart:
    """The layers that one pipeline stage holds. The first stage also has the embedding, and the last the LM head."""

    layers: range
    has_embedding: bool
    has_lm_head: bool

    @classmethod
    def whole(cls, spec: ModelSpec) -> "ModelPart":
        return cls(spec.layer_indices, has_embedding=True, has_lm_head=True)

    @classmethod
    def mtp_head(cls, spec: ModelSpec) -> "ModelPart":
        """Return the part of `spec.with_mtp_layer()` that is the MTP head."""
        return cls(spec.naming.mtp_layers[:1], has_embedding=False, has_lm_head=False)

    def __str__(self) -> str:
        """Describe the part, for messages and for the name of its int4 archive."""
        contents = []
        if self.has_embedding:
            contents.append("the embedding")
        if self.layers:
            contents.append(f"layers {self.layers[0]} to {self.layers[-1]}")
        if self.has_lm_head:
            contents.append("the head")
        return " and ".join(contents)

    def holds(self, spec: ModelSpec, name: str) -> bool:
        """Return whether this part is responsible for the tensor `name`: it must either use the tensor or refuse it."""
        if match := LAYER_PREFIX.match(name):
            return min(int(match[1]), len(spec.layers) - 1) in self.layers  # layers past the last go with the last
        if name.startswith("model.embed_tokens."):
            return self.has_embedding or (self.has_lm_head and spec.tied_head)
        if name.startswith(("model.norm.", "lm_head.")):
            return self.has_lm_head
        return self.has_embedding


class PipelineGroup:
    """The stages that load a model together, each making the same calls. This base class is a group of one."""

    rank = 0
    count = 1

    def gather(self, value: Any) -> list[Any]:
        """All-gather: return every stage's `value`, by rank."""
        return [value]

    @contextmanager
    def together(self) -> Iterator[None]:
        """Make an error on any stage within the block an error on all."""
        yield


SINGLE_PROCESS = PipelineGroup()
