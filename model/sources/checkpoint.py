"""A folder of weights as transformers saves them, or the files of it that hold one part of the model."""

from functools import cached_property
from pathlib import Path

from torch import Tensor

from latentserve.kernels.blocks import Blocks
from latentserve.kernels.progress import tracked
from latentserve.model.digest import digest_of, file_digest
from latentserve.model.families import describe
from latentserve.model.families.quantization import read_quantization
from latentserve.model.fields import ModelError
from latentserve.model.part import ALONE, Part, Peers
from latentserve.model.sources.gguf.folder import open_folder
from latentserve.model.sources.quantized import gathered
from latentserve.model.sources.source import Source
from latentserve.model.sources.stored import Values, widened
from latentserve.model.sources.transposed import with_outputs_first
from latentserve.model.sources.unchanged import Unchanged
from latentserve.model.sources.weight_files import FLOATS, Plain, check_finite, open_weights, shard_names, weight_files
from latentserve.model.spec import ModelSpec

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Checkpoint(Source):
    def __init__(
        self,
        folder: Path,
        spec: ModelSpec | None = None,
        part: Part | None = None,
        peers: Peers = ALONE,
        *,
        update: bool = False,
    ) -> None:
        """An `update`, such as one step of a trainer's, must be finite, and leaves nothing in the cache folder."""
        self.folder, self.peers, self.update, self.unchanged = folder, peers, update, Unchanged(folder)
        self.spec, quantization = spec or describe(folder), read_quantization(folder)
        self.part, self.naming = part or Part.of(self.spec), self.spec.naming
        self.quantised = self.spec.stored_bits.keeps_codes
        if quantization and quantization.method == "gguf":
            self.paths, stored = open_folder(folder)
            self.stored = self.naming.applied(stored)
        else:
            self.paths = files_of(self.spec, self.part, folder)
            opened = self._open(self.paths)
            stored = dict(with_outputs_first(opened) if self.naming.experts_may_be_transposed else opened)
            self.stored = gathered(quantization, stored) if quantization else stored
        self.unread = {name for name in self.stored if self.part.holds(self.spec, name)}

    def __contains__(self, name: str) -> bool:
        return name in self.stored

    @cached_property
    def file_digests(self) -> dict[str, str]:
        return {
            path.name: file_digest(path, passing=self.update) for path in tracked(self.paths, "Hashing the weights")
        }

    @cached_property
    def digest(self) -> str:
        """Of every part's files."""
        known: dict[str, str] = {}
        for stage, files in enumerate(self.peers.gather(self.file_digests)):
            for name, digest in files.items():
                if known.setdefault(name, digest) != digest:
                    raise ModelError(f"Stage {stage} has other weights in {name}. Give every stage the same model.")
        return digest_of(known[name] for name in sorted(known))

    def values(self, name: str, *shape: int, index: int | None = None) -> Values:
        values = self._read(name, shape, index)
        if isinstance(values, Tensor) and values.dtype not in FLOATS:
            raise ModelError(f"{name} is stored as {values.dtype}, and no quantization_config says how to read that.")
        if self.update:
            check_finite(values.scales if isinstance(values, Blocks) else values, f"{self.folder}: {name}")
        return values

    def _open(self, paths: list[Path]) -> dict[str, Plain]:
        stored: dict[str, Plain] = {}
        for path in paths:
            tensors = self.naming.applied(open_weights(path, may_change=self.update))
            for name in sorted(tensors.keys() & stored.keys()):
                raise ModelError(f"{path} holds {name}, and so does another shard. They are not of one checkpoint.")
            stored |= tensors
        return stored

    def _read(self, name: str, shape: tuple[int, ...], index: int | None) -> Values:
        if name not in self.stored:
            raise ModelError(f"The weights in {self.folder} lack {name}, which config.json calls for.")
        self.unread.discard(name)
        if (stored := self.stored[name]).shape != shape:
            raise ModelError(f"{name} has shape {list(stored.shape)}, but config.json calls for {list(shape)}.")
        return stored.read(index)

    def finish(self) -> None:
        self.unchanged.check()
        # transformers declares such a layer by default, so one must also have the projection that only they do.
        predicting = [f"model.layers.{layer}." for layer in self.naming.predicting]
        skipped = tuple(layer for layer in predicting if f"{layer}eh_proj.weight" in self.stored)
        # A weight that nothing asked for belongs to a feature that would otherwise be left out in silence.
        for name in sorted(self.unread):
            if not name.startswith(skipped) and not self._is_idle_bias(name):
                raise ModelError(f"The weights in {self.folder} hold {name}, which config.json does not call for.")

    def _is_idle_bias(self, name: str) -> bool:
        """AutoGPTQ gave every module one, of zeros."""
        return self.quantised and name.endswith(".bias") and not widened(self.stored[name].read()).any()


def files_of(spec: ModelSpec, part: Part, folder: Path) -> list[Path]:
    """Those that hold a part's tensors. The last part also has any that no part needs, so that all are hashed."""
    paths, names = weight_files(folder), spec.naming.applied(shard_names(folder))
    own = {file for name, file in names.items() if part.holds(spec, name)}
    others = set(names.values()) - own
    return [path for path in paths if not names or path.name in own or (part.predicts and path.name not in others)]
