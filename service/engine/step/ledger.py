"""Tensors that stay on the device, in one block. A step's changes to all of them go up together, in one copy."""

import math
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

WORDS = {torch.int32: np.int32, torch.int64: np.int64, torch.float32: np.float32}
ALIGNMENT = 16  # words

Layout = dict[str, tuple[torch.dtype, tuple[int, ...]]]


class Ledger:
    """All values are zero at first. Between two flushes, none may be written twice."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        sizes = _sizes(layout)
        *starts, total = accumulate((size + -size % ALIGNMENT for size in sizes), initial=0)
        # numpy's zeros take no memory until they are written, and most of these never are.
        on_host = device.type == "cpu"
        self.words = (
            torch.from_numpy(np.zeros(total, np.int32))
            if on_host
            else torch.zeros(total, dtype=torch.int32, device=device)
        )
        self.tensors: dict[str, Tensor] = {}
        self.places: dict[str, tuple[int, int, type]] = {}  # the first word, the words in a row, and the host's type
        for (name, (dtype, shape)), start, size in zip(layout.items(), starts, sizes, strict=True):
            self.tensors[name] = self.words[start : start + size].view(dtype).view(shape)
            self.places[name] = start, size // shape[0], WORDS[dtype]
        self.indices: list[NDArray[np.int64]] = []
        self.values: list[NDArray[np.int32]] = []

    def write(self, name: str, values: ArrayLike, row: int = 0, offset: int = 0) -> None:
        """A run of values, from `offset` words into the tensor's `row`."""
        start, row_words, kind = self.places[name]
        words, first = np.ascontiguousarray(values, kind).ravel().view(np.int32), start + row * row_words + offset
        self.indices.append(np.arange(first, first + len(words)))
        self.values.append(words)

    def scatter(self, name: str, values: ArrayLike, rows: ArrayLike, offsets: ArrayLike) -> None:
        """Values of one word each, at any places."""
        start, row_words, kind = self.places[name]
        self.indices.append(np.asarray(rows, np.int64) * row_words + np.asarray(offsets, np.int64) + start)
        self.values.append(np.asarray(values, kind).view(np.int32))

    def flush(self) -> None:
        changes = torch.from_numpy(np.concatenate(self.indices + self.values).reshape(2, -1))
        indices, values = changes.to(self.words.device, non_blocking=True)
        self.words[indices] = values.int()
        self.indices, self.values = [], []


def bytes_for(layout: Layout) -> int:
    return 4 * sum(_sizes(layout))


def _sizes(layout: Layout) -> list[int]:
    return [math.prod(shape) * dtype.itemsize // 4 for dtype, shape in layout.values()]
