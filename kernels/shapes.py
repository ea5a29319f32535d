"""Holding one call's tensors to shapes that are written in letters."""

import torch
from torch import Tensor


class Shapes:
    def __init__(self, kernel: str, plain_torch: bool) -> None:
        self.kernel, self.plain_torch = kernel, plain_torch
        self.sizes: dict[str, int] = {}

    def _alike(self, **tensors: Tensor | None) -> None:
        for name, tensor in tensors.items():
            self._tensor(name, tensor, "T", "C")

    def _bundle(self, name: str, bundle: object, axis: str, **others: tuple[str | int, ...]) -> None:
        for field, tensor in vars(bundle).items():
            self._fit(f"{name}.{field}", tensor.shape, *others.get(field, (axis,)))

    def _tensor(self, name: str, tensor: Tensor | None, *axes: str | int) -> None:
        if tensor is None:
            return
        self._fit(name, tensor.shape, *axes)
        self._refuse_gradient(name, tensor)
        if tensor.stride(-1) != 1 and tensor.shape[-1] > 1 and not self.plain_torch:
            raise self._refusal(f"{name} must have a contiguous last axis. Pass {name}.contiguous().")

    def _fit(self, name: str, shape: tuple[int, ...], *axes: str | int) -> None:
        """An axis is a size, or a letter that takes the first size that it meets."""
        fits = len(shape) == len(axes)
        for axis, size in zip(axes, shape, strict=False):
            fits &= size == (self.sizes.setdefault(axis, size) if isinstance(axis, str) else axis)
        if not fits:
            wanted = ", ".join(f"{axis}={self.sizes[axis]}" if axis in self.sizes else str(axis) for axis in axes)
            raise self._refusal(f"{name} has shape {list(shape)}, and the other operands call for [{wanted}].")

    def _refuse_gradient(self, name: str, tensor: Tensor) -> None:
        if tensor.requires_grad and torch.is_grad_enabled() and not self.plain_torch:
            advice = "Call it under torch.no_grad(), or train with the reference backend."
            raise self._refusal(f"{name} requires a gradient, and this backend computes none. {advice}")

    def _refusal(self, problem: str) -> ValueError:
        return ValueError(f"{self.kernel}: {problem}")
