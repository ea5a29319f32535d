"""The fingerprint covers what changes an answer's bits, and does not depend on the names in our code."""

import shutil
from dataclasses import dataclass, replace
from typing import NamedTuple

import pytest

from latentserve.kernels.backend import get_backend
from latentserve.model.digest import digest_of
from latentserve.model.families.registry import read_model_spec
from latentserve.service.diagnostics.same_bits import write_model
from latentserve.service.engine.embedder import load_encoders
from latentserve.service.engine.engine import Engine
from latentserve.service.engine.fingerprint import Fingerprint
from latentserve.service.engine.options import EngineOptions
from tests.model.encoders import MEAN, write_encoder

PINNED = {
    "dense": "fp_b1a07892d154bb7b",
    "experts": "fp_83628c0940a9124e",
    "grouped": "fp_07020d77d4a9599c",
    "hybrid": "fp_70f59e9164286697",
}


@pytest.mark.parametrize("kind", PINNED)
def test_only_a_new_release_changes_a_models_fingerprint(tmp_path, kind):
    """Adding, removing or reordering a field of a spec fails this, and needs a new version."""
    write_model(kind, tmp_path)
    fingerprint = Engine.load(tmp_path, attention_backend="cpu", kv_cache_tokens=64).fingerprint
    assert replace(fingerprint, release="any").name == PINNED[kind]


def test_a_digest_reads_values_and_no_class_or_field_name():
    class Pair(NamedTuple):
        left: int
        right: float

    @dataclass
    class Spec:
        pairs: list

    @dataclass
    class Renamed:
        entries: list

    digest = digest_of([Spec([{"key": Pair(1, 2.0)}])])
    assert digest == digest_of([Renamed([{"key": (1, 2.0)}])])
    assert digest != digest_of([Spec([{"key": Pair(1, 3.0)}])])


def test_only_a_backend_of_the_users_own_is_named_by_its_class(checkpoint):
    def describe_backend(backend):
        return Fingerprint.of_model("", read_model_spec(checkpoint("dense")), None, backend, {}).backend

    class Mine(type(get_backend("cpu", threads=1))):
        pass

    assert describe_backend(get_backend("cpu", threads=1)) == "cpu"
    assert describe_backend(get_backend("reference")).startswith("reference (torch ")
    assert describe_backend(Mine(threads=1)).startswith(f"cpu ({__name__}:{Mine.__qualname__}, torch ")


def test_the_fingerprint_covers_what_changes_bits_and_nothing_else(checkpoint, tmp_path):
    def name(folder=None, **options):
        return Engine.load(str(folder or checkpoint("dense")), **{"kv_cache_tokens": 64} | options).fingerprint.name

    harmless = {"threads": 3, "max_num_seqs": 2, "speculative_tokens": 0, "kv_cache_tokens": 128, "dtype": "bfloat16"}
    assert name(shutil.copytree(checkpoint("dense"), tmp_path / "elsewhere"), **harmless) == name()
    changes = {"dtype": "float32", "quantization": "int8", "kv_cache_dtype": "int8", "prefill_form": "expanded"}
    changes |= {"attention_backend": "reference", "load_format": "dummy"}
    names = [name(), name(checkpoint("yarn")), *(name(**{flag: value}) for flag, value in changes.items())]
    assert len(set(names)) == len(names)


def test_only_a_new_release_changes_the_digests_of_an_encoders_spec(tmp_path):
    options = EngineOptions(embedding_model=str(write_encoder(tmp_path, "bert", MEAN)))
    fingerprint = load_encoders(options, get_backend("cpu", threads=1))["embedding"].fingerprint
    assert (fingerprint.config, fingerprint.settings["encoding"]) == ("1d7c91a45df5d974", "c4451c73fb4110a1")
