"""Calibrated int4, and the archive that keeps it between starts."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from latentserve.model.errors import ModelError
from tests.conftest import shared_backend
from tests.model.checkpoints import oracle_logprobs
from tests.model.steps import load_decoder, random_tokens, run_steps

TOKENS = random_tokens(40)


@pytest.fixture
def home(tmp_path, monkeypatch):
    """Where int4 weights are kept. Compiled kernels stay where they were."""
    monkeypatch.setattr("latentserve.model.quantization.archive.cache_folder", lambda: tmp_path / "cache")
    return tmp_path / "cache" / "int4"


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("experts"), tmp_path / "model")


def logprobs(folder, threads=2, quantization="int4", **options):
    backend = shared_backend("cpu", "auto", quantization=quantization, threads=threads)
    return run_steps(load_decoder(folder, backend, **options), [TOKENS])[0]


def starts(folder, caplog, **options):
    """Whether the start quantised, and its logprobs."""
    caplog.clear()
    with caplog.at_level("INFO"):
        result = logprobs(folder, **options)
    return "Quantising" in caplog.text, result


@pytest.mark.parametrize("kind", ["dense", "low_rank", "v2", "v32", "minicpm3", "llama", "qwen3_moe"])
def test_quantised_models_stay_near_transformers(checkpoint, home, kind):
    rows = slice(8 if kind == "v32" else None)  # later tokens choose among keys, and noise changes the choice
    expected = oracle_logprobs(checkpoint(kind), TOKENS)[rows]
    unrelated = (expected - expected.roll(1, 0)).abs().median()
    for options, share in [({}, 0.3), ({"quantization": "int8", "kv_cache_dtype": "int8"}, 0.04)]:
        assert (logprobs(checkpoint(kind), **options)[rows] - expected).abs().median() < share * unrelated


def test_a_second_start_reads_the_kept_weights_whatever_its_settings(folder, home, caplog):
    quantised, first = starts(folder, caplog)
    again, second = starts(folder, caplog, threads=1)
    assert (quantised, again, torch.equal(first, second)) == (True, False, True)
    assert not starts(folder, caplog, prefill_form="expanded")[0]


def overwritten(data, at):
    return data[:at] + b"?" * 9 + data[at + 9 :]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-40],
        lambda data: overwritten(data, 900),
        lambda data: overwritten(data, data.index(b"PK\x01\x02") - 20),
        lambda data: overwritten(data, data.rindex(b" from ")),
    ],
    ids=["cut short", "first layer", "last layer", "a name in the directory"],
)
def test_damage_is_repaired_with_the_same_bytes_on_any_thread_count(folder, home, damage):
    expected = logprobs(folder)
    (path,) = home.glob("*.zip")
    path.write_bytes(damage(whole := path.read_bytes()))
    assert torch.equal(logprobs(folder, threads=5), expected)
    assert (path.read_bytes() == whole) is True


def test_new_weights_replace_the_old_copy_and_a_removed_model_leaves_none(folder, home, caplog):
    before = logprobs(folder)
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.0.mlp.up_proj.weight"] *= -1
    save_file(tensors, folder / "model.safetensors")
    quantised, after = starts(folder, caplog)
    assert quantised and not torch.equal(before, after)
    assert torch.equal(logprobs(folder.rename(folder.with_name("moved"))), after)
    assert sorted(path.suffix for path in home.iterdir()) == [".lock", ".source", ".zip"]


def test_a_cache_that_cannot_be_written_costs_only_time(folder, home, caplog):
    home.parent.write_text("a file, not a folder")
    unkept = logprobs(folder)
    assert "Cannot keep the quantised weights" in caplog.text
    home.parent.unlink()
    assert torch.equal(logprobs(folder), unkept)


def test_a_refused_checkpoint_is_refused_again(folder, home):
    save_file(load_file(folder / "model.safetensors") | {"extra": torch.ones(1)}, folder / "model.safetensors")
    for _ in range(2):
        with pytest.raises(ModelError, match="hold extra"):
            logprobs(folder)
    assert sorted(path.suffix for path in home.iterdir()) == [".lock", ".source"]


def test_dummy_weights_touch_no_disk_and_no_tokenizer_is_needed(folder, home):
    assert logprobs(folder, dummy=True).isfinite().all()
    assert not home.exists()
    (folder / "tokenizer.json").unlink()
    assert logprobs(folder).isfinite().all()
