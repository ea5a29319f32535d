"""Applying LoRA adapters: an interceptor adds each token's own delta to every GEMM. The layers know nothing of it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from torch import Tensor

from latentserve.kernels.dispatch import OPS
from latentserve.kernels.interceptor import Call, Interceptor
from latentserve.kernels.low_rank import Bank, ExpertBanks
from latentserve.kernels.operands import Gate
from latentserve.kernels.ops import Ops, Weight


@dataclass(frozen=True, eq=False)
class Target:
    """A weight as one op reads it. A tied weight has one delta for `embed`, and another for `linear`.

    Weights are compared by identity, as a backend's need not be hashable. Holding the weight keeps that identity from
    passing to another object.
    """

    op: str  # its name
    weight: Weight

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Target) and self.op == other.op and self.weight is other.weight

    def __hash__(self) -> int:
        return hash((self.op, id(self.weight)))


Banks: TypeAlias = dict[Target, tuple[Bank, Gate | None]]  # each target's adapters, and its weight's activation


class LoRAInterceptor(Interceptor):
    """Follows each op that reads an adapted weight with `low_rank`."""

    def __init__(
        self, inner: Ops, without_activation: Callable[[Weight], Weight], banks: Banks, adapters: Tensor
    ) -> None:
        """`without_activation` is `Backend.opened`, which views a gated weight without its fused activation.

        adapters [T] int32 are the tokens' indices in the banks.
        """
        super().__init__(inner)
        self.without_activation = without_activation
        self.banks = banks
        self.adapters = adapters

    def intercept(self, call: Call) -> Any:
        if not call.weights:
            return call()
        if call.method not in _RULES:
            raise NotImplementedError(f"{call.method} reads a weight, and has no rule for adding a LoRA delta to it.")
        bank_and_gate = [self.banks.get(Target(call.method, weight), (None, None)) for weight in call.weights]
        if not any(bank for bank, _ in bank_and_gate):
            return call()
        return _RULES[call.method](self, call, *bank_and_gate)

    def _add_delta(self, call: Call, bank_and_gate: tuple[Bank, Gate | None]) -> Tensor:
        """Add the delta of an op that only multiplies its first operand by its weight."""
        x = call.arguments[OPS[call.method].parameters[0]]
        bank, _ = bank_and_gate
        return self.inner.low_rank(x, bank, self.adapters, call())

    def _linear(self, call: Call, bank_and_gate: tuple[Bank, Gate | None]) -> Tensor:
        """Add the delta between the GEMM and its activation, which then has to be a separate op."""
        bank, gate = bank_and_gate
        if gate:
            call = call.replacing(weight=self.without_activation(call.arguments["weight"]))
        total = call()
        x = call.arguments["x"]
        if norm := call.arguments.get("norm"):
            x = self.inner.norm(x, norm)
        self.inner.low_rank(x, bank, self.adapters, total)
        if not gate:
            return total
        half = total.shape[1] // 2
        return self.inner.gate(total[:, :half], total[:, half:], gate)

    def _experts(self, call: Call, gate_up: tuple[Bank | None, Any], down: tuple[Bank | None, Any]) -> Tensor:
        """Hand the banks to the op, which adds the deltas while its rows are sorted by expert."""
        return call.replacing(banks=ExpertBanks(self.adapters, gate_up[0], down[0]))()


_RULES: dict[str, Callable[..., Tensor]] = {
    "embed": LoRAInterceptor._add_delta,
    "project_k_thd": LoRAInterceptor._add_delta,
    "project_v_htr": LoRAInterceptor._add_delta,
    "linear": LoRAInterceptor._linear,
    "experts": LoRAInterceptor._experts,
}
