"""Converting a Llama to MLA."""

import json

import pytest
import torch

from latentserve.model.chat.tokenizer import Tokenizer
from latentserve.model.errors import ModelError
from latentserve.model.families.registry import read_model_spec
from latentserve.model.loader.convert import LlamaConfig, convert
from latentserve.model.loader.prepare import prepare
from tests.conftest import shared_backend
from tests.model.checkpoints import edit_json, oracle_logprobs, write_checkpoint, write_llama
from tests.model.steps import assert_near, load_decoder, random_tokens, run_steps

TOKENS = random_tokens(10)
# Every pair turns, so the conversion is exact.
EXACT = {"rope_parameters": {"rope_theta": 100.0}, "tie_word_embeddings": True}
# Two groups, and of a head's four pairs the last is still.
GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "rope_parameters": {"rope_theta": 8e6}}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LATENTSERVE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def converted(folder, **settings):
    convert(str(write_llama(folder / "llama", **settings)), folder / "mla")
    return folder / "mla"


@pytest.mark.parametrize(
    ("settings", "dtype", "shape"),
    [(EXACT, torch.float16, (3, 16, 0, 16, 16, 1)), (GROUPED, torch.bfloat16, (4, 20, 2, 12, 8, 1))],
    ids=["exact", "grouped"],
)
def test_a_converted_model_gives_its_sources_logprobs(tmp_path, backend, settings, dtype, shape):
    source = write_llama(tmp_path / "llama", dtype, **settings)
    out = tmp_path / "mla"
    convert(str(source), out)
    expected = oracle_logprobs(source, TOKENS)
    assert read_model_spec(out).shape == shape
    assert_near(oracle_logprobs(out, TOKENS), expected)
    assert_near(run_steps(load_decoder(out, backend), [TOKENS], [(9,), (1,)])[0], expected)
    assert Tokenizer.load(out).chat_template


def test_each_head_reads_only_its_own_groups_columns(tmp_path, checkpoint):
    backend = shared_backend("reference")
    support = load_decoder(converted(tmp_path, **GROUPED), backend).layers[0].mixer.absorbed.support
    assert support.keys[1].nonzero().flatten().tolist() == [0, 1, *range(20, 26)]
    assert support.keys[2].nonzero().flatten().tolist() == [10, 11, *range(26, 32)]
    assert support.values[2].nonzero().flatten().tolist() == [*range(12, 20)]
    assert load_decoder(checkpoint("dense"), backend).layers[0].mixer.absorbed.support is None


def test_the_default_model_has_four_still_pairs(tmp_path):
    config = {"model_type": "llama", "hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3}
    config |= {"num_hidden_layers": 30, "rope_theta": 100000, "rope_scaling": None, "max_position_embeddings": 8192}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert LlamaConfig.read(tmp_path).mla_shape == (9, 216, 8, 168, 64, 1)


def test_a_converted_model_refuses_float16(tmp_path):
    with pytest.raises(ModelError, match="underflows in float16"):
        load_decoder(converted(tmp_path), shared_backend("reference", "float16"))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "mistral"}, 'model_type is "mistral"'),
        ({"attention_bias": True}, "attention_bias is true"),
        ({"rope_scaling": {"rope_type": "llama3"}}, 'rope_type is "llama3"'),
        ({"num_key_value_heads": 3, "head_dim": 256}, "cache row of 1536"),
        ({"intermediate_size": 64}, "gate_proj.weight has shape"),
    ],
)
def test_a_source_that_cannot_be_converted_is_refused_and_leaves_nothing(tmp_path, changes, cause):
    source = write_llama(tmp_path / "llama")
    edit_json(source / "config.json", **changes)
    with pytest.raises(ModelError, match=cause):
        convert(str(source), tmp_path / "mla")
    assert list(tmp_path.iterdir()) == [source]


def test_only_an_empty_folder_is_written_over(tmp_path):
    source = write_llama(tmp_path / "llama")
    out = tmp_path / "mla"
    out.mkdir()
    convert(str(source), out)
    with pytest.raises(ModelError, match="not an empty folder"):
        convert(str(source), out)


@pytest.mark.parametrize("write", [write_llama, write_checkpoint])
def test_a_folder_is_used_where_it_is(tmp_path, cache, write):
    assert prepare(str(write(tmp_path / "model"))) == tmp_path / "model"
    assert not cache.exists()
