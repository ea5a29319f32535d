"""A stand-in for a backend, which adds each row's own adapter to every product. The layers know nothing of it."""

from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from latentserve.kernels.backend import Backend
from latentserve.kernels.low_rank import Bank, ExpertBanks
from latentserve.kernels.operands import Gate, Norm, Routing
from latentserve.kernels.ops import Weight


class Target(NamedTuple):
    kernel: str  # a tied weight is changed apart for `embed` and for `linear`
    weight: int  # its `id`


Banks: TypeAlias = dict[Target, tuple[Bank, Gate | None]]


class Adapting:
    def __init__(self, backend: Backend, banks: Banks, adapters: Tensor) -> None:
        self.backend, self.banks, self.adapters = backend, banks, adapters

    def __getattr__(self, name: str) -> Any:
        return getattr(self.backend, name)

    def embed(self, token_ids: Tensor, weight: Weight) -> Tensor:
        return self._added("embed", token_ids, weight)

    def project_k_thd(self, q_nope: Tensor, w_k: Weight) -> Tensor:
        return self._added("project_k_thd", q_nope, w_k)

    def project_v_htr(self, mixed: Tensor, w_v: Weight) -> Tensor:
        return self._added("project_v_htr", mixed, w_v)

    def linear(self, x: Tensor, weight: Weight, *, norm: Norm | None = None, **options: Any) -> Tensor:
        backend, (bank, gate) = self.backend, self._bank("linear", weight)
        total = backend.linear(x, backend.opened(weight) if gate else weight, norm=norm, **options)
        if bank:
            backend.low_rank(backend.norm(x, norm) if norm else x, bank, self.adapters, total)
        return backend.gate(total[:, : total.shape[1] // 2], total[:, total.shape[1] // 2 :], gate) if gate else total

    def experts(self, x: Tensor, routing: Routing, gate_up: Weight, down: Weight, residual: Tensor | None) -> Tensor:
        first, second = (self._bank("experts", weight)[0] for weight in (gate_up, down))
        options: dict[str, Any] = {"banks": ExpertBanks(self.adapters, first, second)} if first or second else {}
        return self.backend.experts(x, routing, gate_up, down, residual, **options)

    def _bank(self, kernel: str, weight: Weight) -> tuple[Bank | None, Gate | None]:
        return self.banks.get(Target(kernel, id(weight)), (None, None))

    def _added(self, kernel: str, x: Tensor, weight: Weight) -> Tensor:
        total, (bank, _) = getattr(self.backend, kernel)(x, weight), self._bank(kernel, weight)
        return self.backend.low_rank(x, bank, self.adapters, total) if bank else total
