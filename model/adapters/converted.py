"""An adapter for the Llama that the served model was converted from. Its rows move as the weights' did."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from latentserve.model.adapters.factors import side_by_side
from latentserve.model.adapters.peft import Pair, Saved
from latentserve.model.loader.llama_to_mla import cache_rows, query_rows, source_groups
from latentserve.model.spec import ModelSpec
from latentserve.model.weights.source import WeightSource

SOURCES = {"q_proj": ("q_proj",), "kv_a_proj_with_mqa": ("k_proj", "v_proj"), "kv_b_proj": ()}


class ForSource(Saved):
    def __init__(self, folder: Path, spec: ModelSpec, is_own: Callable[[str], bool]) -> None:
        super().__init__(folder, spec.naming, is_own)
        self.spec, (heads, *_, width, _) = spec, spec.shape
        self.rows = {"q_proj": heads * width} | dict.fromkeys(("k_proj", "v_proj"), source_groups(spec.shape) * width)

    def pair(self, module: str, outputs: int, inputs: int, kernel: str = "linear") -> Pair | None:
        at, _, name = module.rpartition(".")
        if name not in SOURCES or kernel != "linear":
            return super().pair(module, outputs, inputs, kernel)
        sizes = [self.rows[one] for one in SOURCES[name]]
        each = [Saved.pair(self, f"{at}.{one}", self.rows[one], inputs) for one in SOURCES[name]]
        joined = side_by_side(each, sizes)
        return Pair(joined.down, self._moved(*joined.up.split(sizes))) if joined else None

    def wholes(self, base: Callable[[], WeightSource]) -> dict[str, Tensor]:
        wholes = super().wholes(base)
        for at in {name.rsplit(".", 2)[0] for name in wholes if name.split(".")[-2] in self.rows}:
            for name, sources in SOURCES.items():
                shapes = {f"{at}.{one}.weight": (self.rows[one], self.spec.hidden_size) for one in sources}
                if given := [one for one in shapes if wholes.pop(one, None) is not None]:
                    parts = (self._read(one, *own) if one in given else torch.zeros(own) for one, own in shapes.items())
                    moved = self._moved(*(part.float() for part in parts))
                    is_new = self._moved(*(torch.full(own, float(one in given)) for one, own in shapes.items())) != 0
                    target = f"{at}.{name}.weight"
                    wholes[target] = moved.where(is_new, base().tensor(target, *moved.shape).float())
        return wholes

    def _moved(self, *rows: Tensor) -> Tensor:
        return query_rows(self.spec.shape, *rows) if len(rows) == 1 else cache_rows(self.spec.shape, *rows)
