"""What comes before the layers and after them: the embedding, and the head."""

from dataclasses import dataclass, replace

from torch import Tensor

from latentserve.kernels.operands import Norm
from latentserve.kernels.ops import Ops, Weight
from latentserve.model.layers.layer import root_of
from latentserve.model.layers.layer_inputs import LayerInputs
from latentserve.model.layers.residual import HiddenStates
from latentserve.model.pipeline import ModelPart
from latentserve.model.spec import ModelSpec
from latentserve.model.weights.specs import Rows


@dataclass(frozen=True, eq=False)
class Ends:
    """A part of a model has None in the place of the embedding or the head that another holds."""

    embedding: Weight
    embedding_scale: float
    layer_inputs: LayerInputs | None
    final_norm: Norm
    head: Weight
    logits_cap: float | None

    @classmethod
    def needing(cls, spec: ModelSpec, part: ModelPart, tied: bool) -> "Ends":
        at = root_of(spec)
        embedding = at.linear("embed_tokens", spec.vocab_size, at.hidden, precision="8 bits")
        head = embedding if tied else replace(embedding, parts=(Rows("lm_head", spec.vocab_size),))
        inputs = spec.layer_inputs if part.has_embedding else None
        return cls(
            embedding=embedding if part.has_embedding else None,
            embedding_scale=spec.embedding_scale,
            layer_inputs=LayerInputs.needing(spec, inputs.width, at) if inputs else None,
            final_norm=at.norm("norm" if part.has_lm_head else None, factor=spec.logits_scale),
            head=head if part.has_lm_head else None,
            logits_cap=spec.logits_cap,
        )

    def embed(self, backend: Ops, token_ids: Tensor) -> HiddenStates:
        """token_ids [T] int32. `backend` is the one that packed the weights, or a wrapper around it."""
        x = backend.embed(token_ids, self.embedding)
        if self.embedding_scale != 1:
            x = backend.scale(x, self.embedding_scale)
        return HiddenStates(x, self.layer_inputs.forward(backend, token_ids, x) if self.layer_inputs else None)

    def logits(self, backend: Ops, hidden: Tensor, out: Tensor | None = None) -> Tensor:
        """hidden [n, C] -> [n, vocabulary]."""
        logits = backend.linear(hidden, self.head, norm=self.final_norm, out=out)
        return backend.cap(logits, self.logits_cap, out=logits) if self.logits_cap else logits
