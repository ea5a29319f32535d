"""The keys of a GGUF file mean what they mean to llama.cpp, or to Ollama in its own files."""

import json

import numpy as np
import pytest

from latentserve.model.chat.fim import FimFormat
from latentserve.model.chat.tokenizer import Tokenizer
from latentserve.model.config import Config
from latentserve.model.errors import ModelError
from latentserve.model.families.registry import gguf_architecture, read_model_spec
from latentserve.model.gguf.header import Header, TensorInfo, tensor_type
from latentserve.model.gguf.metadata import GgufModel, to_config
from latentserve.model.gguf.vocabulary import TokenType, Vocabulary
from latentserve.model.loader import gguf
from latentserve.model.loader.generation_config import read_sampling_defaults
from latentserve.model.loader.prepare import prepare
from tests.conftest import shared_backend
from tests.model.checkpoints import oracle_logprobs, write_checkpoint
from tests.model.gguf_files import Type, write_gguf
from tests.model.steps import assert_near, load_decoder, random_tokens, run_steps

TOKENS = random_tokens(20)
LINEAR = {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}}
GEMMA3 = {"layer_types": None, "query_pre_attn_scalar": 10, "final_logit_softcapping": None}
LOCAL = {"rope_type": "default", "rope_theta": 50.0}
GLOBAL = {"rope_type": "default", "rope_theta": 1e6}
OLLAMAS = {"rope.freq_base": None, "rope.global.freq_base": 1e6, "rope.local.freq_base": 50.0}


def gemma3(layers, **scaling):
    ropes = {"sliding_attention": LOCAL, "full_attention": GLOBAL | scaling}
    return GEMMA3 | {"num_hidden_layers": layers, "rope_parameters": ropes}


CASES = {  # a source, and what its file says
    "a factor with no type is linear": ("llama", LINEAR, {"rope.scaling.factor": 4.0}),
    "the first key for linear scaling": ("llama", LINEAR, {"rope.scale_linear": 4.0}),
    "a window's period": (
        "gemma3_text",
        gemma3(2) | {"layer_types": ["sliding_attention", "full_attention"]},
        {"attention.sliding_window_pattern": 2, "rope.freq_base_swa": 50.0},
    ),
    "Ollama's Gemma 3 1B": ("gemma3_text", gemma3(26), OLLAMAS | {"final_logit_softcapping": 3.0}),
    "Ollama's Gemma 3 4B": ("gemma3_text", gemma3(34, rope_type="linear", factor=8.0), OLLAMAS),
    "Granite 4's list of heads": ("granitemoehybrid", {}, {}),
    "Granite with no scale": ("granitemoehybrid", {"attention_multiplier": 10**-0.5}, {"attention.scale": None}),
    "Ollama's Qwen3.5": ("qwen3_5_text", {}, {"attention.head_count_kv": [0, 2], "ssm.v_head_reordered": True}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_file_gives_its_sources_logprobs_beside_a_vision_tower(case, tmp_path):
    kind, settings, keys = CASES[case]
    source = write_checkpoint(tmp_path / "source", kind, **settings)
    towers = {name: (np.zeros((2, 32), np.int32), Type.I32) for name in ("v.blk.0.attn_q.weight", "mm.0.weight")}
    file, _ = write_gguf(source, tmp_path / "tiny.gguf", keys=keys, more=towers)
    [logprobs] = run_steps(load_decoder(prepare(str(file)), shared_backend("reference")), [TOKENS])
    assert_near(logprobs, oracle_logprobs(source, TOKENS))


USUAL = {"block_count": 8, "context_length": 64, "embedding_length": 32, "feed_forward_length": 32}
USUAL |= {"attention.head_count": 2, "attention.layer_norm_rms_epsilon": 1e-5, "rope.freq_base": 500.0}
MLA = {"rope.dimension_count": 4, "attention.key_length_mla": 8, "attention.value_length_mla": 8}
MLA |= {"attention.kv_lora_rank": 8, "attention.q_lora_rank": 8}
MLA |= {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 8}
MLA |= {"attention.indexer.head_count": 2, "attention.indexer.key_length": 8, "attention.indexer.top_k": 4}


def spec_of(folder, architecture, keys):
    """Of a header alone, in which every layer has a router with a bias, and an indexer."""
    parts = ("ffn_gate_inp.weight", "exp_probs_b.bias", "indexer.proj.weight")
    names = ["token_embd.weight", *(f"blk.{layer}.{part}" for layer in range(8) for part in parts)]
    entries = {name: TensorInfo(folder, name, tensor_type(Type.F32), (32, 32), 0) for name in names}
    metadata = Config(folder, USUAL | keys | {"general.architecture": architecture})
    model = GgufModel(Header([], metadata, entries, ""))
    (folder / "config.json").write_text(json.dumps(to_config(model, gguf_architecture(model))))
    return read_model_spec(folder)


@pytest.mark.parametrize(
    ("architecture", "keys", "cause"),
    [
        ("llama", {"attention.layer_norm_rms_epsilon": None}, "rms_epsilon is missing"),
        ("llama", {"rope.scaling_beta": 0.1}, "rope.scaling_beta is 0.1, but latentserve does not know"),
        ("llama", {"attention.clamp_kqv": 8.0}, "clamp_kqv is 8.0"),
        ("llama", {"attention.head_count_kv": [2] * 7 + [1]}, r"num_key_value_heads is \[2"),
        ("qwen2", {"rope.dimension_count": 8}, "dimension_count is 8"),
        ("qwen2", {"rope.scaling.type": "yarn", "rope.scaling.attn_factor": 2.0}, "attn_factor is 2.0"),
        ("smollm3", {"rope.freq_base": None}, "freq_base is missing"),
        ("granite", {}, "logit_scale is missing"),
        ("granite", {"logit_scale": 8.0, "rope.scaling.finetuned": False}, "finetuned is false"),
        ("gpt-oss", {}, "sliding_window is missing"),
        ("lfm2", {"attention.sliding_window": 16}, "sliding_window is 16"),
        ("glm4moe", {"expert_gating_func": 1}, "expert_gating_func is 1"),
        ("deepseek2", MLA | {"expert_gating_func": 1}, "expert_gating_func is 1"),
    ],
)
def test_a_key_that_would_change_the_result_is_not_passed_over(tmp_path, architecture, keys, cause):
    with pytest.raises(ModelError, match=cause):
        spec_of(tmp_path, architecture, keys)


@pytest.mark.parametrize(("context", "indexed"), [(202_752, [0, 1, 2, 3, 4, 5, 6, 7]), (1 << 20, [0, 1, 2, 6])])
def test_glm_5_2_shares_indexers_though_its_first_files_do_not_say_so(tmp_path, context, indexed):
    spec = spec_of(tmp_path, "glm-dsa", MLA | {"context_length": context})
    assert [layer for layer, mixer in enumerate(spec.mixers) if mixer.indexer] == indexed


@pytest.mark.parametrize(("splitting", "epsilon"), [("glm4", 1e-5), ("deepseek-v3", None)])
def test_glm_in_deepseeks_architecture_keeps_its_epsilon(tmp_path, splitting, epsilon):
    assert spec_of(tmp_path, "deepseek2", MLA | {"tokenizer.ggml.pre": splitting}).mixers[0].norm_eps == epsilon


PIECES = {  # as Gemma 3 has them: each one's kind and score
    **dict.fromkeys(("<pad>", "<eos>", "<bos>", "<end_of_turn>"), (TokenType.CONTROL, -1000.0)),
    **dict.fromkeys(("</s>", "  ", "   ", "    "), (TokenType.ADDED, -1000.0)),
    **{piece: (TokenType.NORMAL, -float(rank)) for rank, piece in enumerate(["▁i", "if", "▁if", "▁", "i", "f"])},
    "<image_soft_token>": (TokenType.ADDED, -1000.0),
}


def gemma_vocabulary(folder, **keys):
    kinds, scores = zip(*PIECES.values(), strict=True)
    given = {"model": "llama", "tokens": list(PIECES), "token_type": list(map(int, kinds)), "scores": list(scores)}
    given |= {"bos_token_id": 2, "eos_token_id": 3, "add_space_prefix": False} | keys
    return Vocabulary(Config(folder, {f"tokenizer.ggml.{key}": value for key, value in given.items()}), len(PIECES) - 1)


def tokenizer_of(vocabulary, folder):
    (folder / "tokenizer.json").write_text(vocabulary.tokenizer().to_str(), encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps(vocabulary.config()))
    return Tokenizer.load(folder)


def test_the_keys_name_the_tokens_for_filling_in_the_middle(tmp_path):
    assert FimFormat.find(tokenizer_of(gemma_vocabulary(tmp_path), tmp_path)) is None
    keys = {"prefix_token_id": 1, "fim_pre_token_id": 0, "suffix_token_id": 1, "fim_mid_token_id": 4}
    fim = FimFormat.find(tokenizer_of(gemma_vocabulary(tmp_path, **keys, fim_sep_token_id=999), tmp_path))
    assert fim.prompt([12], [13]) == [2, 0, 12, 1, 13, 4] and fim.stop_token_ids == {0, 1, 4}


def test_runs_of_spaces_are_matched_before_any_merge(tmp_path):
    tokenizer = tokenizer_of(gemma_vocabulary(tmp_path), tmp_path)
    for text, pieces in {"    if": ["    ", "if"], "if if": ["if", " if"], "     if": ["    ", " if"]}.items():
        ids = tokenizer.encode(text, add_special_tokens=False)
        assert [tokenizer.token_bytes(token_id).decode() for token_id in ids] == pieces
        assert tokenizer.decode(ids) == text
    assert tokenizer.size == len(PIECES) - 1  # the image token has no embedding


def test_gemma_also_ends_at_its_eos_but_not_at_an_html_tag(tmp_path):
    assert gemma_vocabulary(tmp_path).end_tokens() == [1, 3]
    assert gemma_vocabulary(tmp_path, eos_token_ids=[0, 3]).end_tokens() == [0, 1, 3]


@pytest.mark.parametrize(
    ("keys", "ids"),
    [
        ({"add_bos_token": False}, [9]),
        ({"add_eos_token": True}, [2, 9, 3]),
        ({"model": "gemma4", "add_bos_token": False, "merges": ["i f"]}, [2, 9]),
        ({"pre": "gemma4", "add_bos_token": False, "merges": ["i f"]}, [2, 9]),
    ],
)
def test_a_text_is_framed_as_llama_cpp_frames_it(tmp_path, keys, ids):
    assert tokenizer_of(gemma_vocabulary(tmp_path, **keys), tmp_path).encode("if") == ids


def test_only_kimis_byte_level_vocabulary_may_come_without_merges(tmp_path):
    given = {"model": "gpt2", "tokens": ["a", "b", "c", "bc", "ab"], "pre": "kimi-k2"}
    metadata = Config(tmp_path, {f"tokenizer.ggml.{key}": value for key, value in given.items()})
    assert Vocabulary(metadata).tokenizer().encode("abc").tokens == ["a", "bc"]
    with pytest.raises(ModelError, match="merges is missing"):
        Vocabulary(metadata.with_overrides(**{"tokenizer.ggml.pre": "qwen2"})).tokenizer()


def test_suppressed_tokens_are_among_the_recommended_settings(tmp_path):
    (tmp_path / "generation_config.json").write_text(json.dumps({"suppress_tokens": [7, 9]}))
    assert read_sampling_defaults(tmp_path, {}) == {"logit_bias": {7: -100, 9: -100}}


@pytest.mark.parametrize(
    ("names", "wanted", "meant"),
    [
        (["tiny.mmproj-Q8_0.gguf", "tiny-mmproj-Q8_0.gguf", "tiny.Q8_0.gguf"], "Q8_0", "tiny.Q8_0.gguf"),
        (["tiny-Q4_0.gguf", "Q8_0/tiny-Q8_0-00001-of-00002.gguf"], "Q8_0", "Q8_0/tiny-Q8_0-00001-of-00002.gguf"),
        (["tiny-Q8_0.gguf", "old/tiny-Q8_0.gguf"], "Q8_0", "tiny-Q8_0.gguf"),
        (["tiny-Q8_0.gguf", "old/tiny-Q4_0.gguf"], None, "tiny-Q8_0.gguf"),
    ],
)
def test_a_type_in_a_folder_means_the_models_file(tmp_path, names, wanted, meant):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert gguf.choose_in_folder(tmp_path, wanted) == tmp_path / meant
