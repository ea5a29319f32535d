"""What comes before the layers and after them: the embedding, and the head."""

from dataclasses import dataclass, replace

from torch import Tensor

from latentserve.kernels.contract import Backend
from latentserve.kernels.memory import Weight
from latentserve.kernels.operands import Norm
from latentserve.model.layers.branch import Flow
from latentserve.model.layers.layer import root_of
from latentserve.model.layers.layer_inputs import LayerInputs
from latentserve.model.spec import ModelSpec
from latentserve.model.weights.needs import Rows


@dataclass(frozen=True, eq=False)
class Ends:
    embedding: Weight
    embedding_scale: float
    layer_inputs: LayerInputs | None
    final_norm: Norm
    head: Weight
    logits_cap: float | None

    @classmethod
    def needing(cls, spec: ModelSpec, tied: bool) -> "Ends":
        at = root_of(spec)
        embedding = at.linear("embed_tokens", spec.vocab_size, at.hidden, precision="8 bits")
        return cls(
            embedding=embedding,
            embedding_scale=spec.embedding_scale,
            layer_inputs=LayerInputs.needing(spec, spec.layer_inputs.width, at) if spec.layer_inputs else None,
            final_norm=at.norm("norm", factor=spec.logits_scale),
            head=embedding if tied else replace(embedding, parts=(Rows("lm_head", spec.vocab_size),)),
            logits_cap=spec.logits_cap,
        )

    def embed(self, backend: Backend, token_ids: Tensor) -> Flow:
        """token_ids [T] int32. `backend` is the one that packed the weights, or a wrapper around it."""
        x = backend.embed(token_ids, self.embedding)
        if self.embedding_scale != 1:
            x = backend.scale(x, self.embedding_scale)
        return Flow(x, self.layer_inputs.forward(backend, token_ids, x) if self.layer_inputs else None)

    def logits(self, backend: Backend, hidden: Tensor, out: Tensor | None = None) -> Tensor:
        """hidden [n, C] -> [n, vocabulary]."""
        logits = backend.linear(hidden, self.head, norm=self.final_norm, out=out)
        return backend.cap(logits, self.logits_cap, out=logits) if self.logits_cap else logits
