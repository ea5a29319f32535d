"""Reading configs and weights: what loads, what is refused by name, and how large a model is said to be."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from latentserve.model.errors import ModelError
from latentserve.model.families.registry import read_model_spec
from latentserve.model.sizes import sizes_of
from latentserve.model.spec import MlpSpec, MoeSpec
from latentserve.model.weights.files import read_bytes
from latentserve.service.engine.engine import Engine
from latentserve.service.engine.request import Request
from tests.conftest import shared_backend
from tests.model.checkpoints import auto_class, edit_json, load_oracle, oracle_logprobs, write_checkpoint
from tests.model.kinds import FAMILIES, YARN
from tests.model.steps import assert_near, load_decoder, random_tokens, run_steps

TOKENS = random_tokens(12)
FULL_SIZE = ["smollm3", "granite", "granitemoe", "phi3", "ministral3", "glm4_moe", "gemma3_text", "gemma4_text"]
FULL_SIZE += ["olmo2", "olmo3", "gpt_oss", "mistral4", "glm_moe_dsa"]
V3 = {
    "model_type": "deepseek_v3",
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_hidden_layers": 61,
    "num_nextn_predict_layers": 1,
    "max_position_embeddings": 163840,
    "eos_token_id": 1,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "v_head_dim": 128,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "rope_theta": 10000,
    "first_k_dense_replace": 3,
    "moe_layer_freq": 1,
    "moe_intermediate_size": 2048,
    "n_shared_experts": 1,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "rope_scaling": {
        "type": "yarn",
        "factor": 40,
        "original_max_position_embeddings": 4096,
        "beta_fast": 32,
        "beta_slow": 1,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
}


@pytest.fixture
def copy_of(checkpoint, tmp_path):
    return lambda kind: shutil.copytree(checkpoint(kind), tmp_path / kind)


def load(folder, **options):
    return load_decoder(folder, shared_backend("reference"), **options)


def matrix_values(tensors):
    return sum(tensor.numel() for name, tensor in tensors.items() if tensor.ndim > 1 and not name.endswith("bias"))


def edit_weights(folder, changes):
    tensors = load_file(folder / "model.safetensors") | changes
    kept = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors")


def test_a_config_in_the_published_spelling_is_read(tmp_path):
    (tmp_path / "config.json").write_text("\ufeff" + json.dumps(V3, indent=2), encoding="utf-8", newline="\r\n")
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7, 9]}')
    config = read_model_spec(tmp_path)
    assert config.shape == (128, 512, 128, 64, 128, 1)
    assert round(sizes_of(config).total / 1e9) == 671
    assert config.mixers[0].scale == pytest.approx(0.135234, abs=1e-6)
    assert [type(layer.feed_forward) for layer in config.layers] == 3 * [MlpSpec] + 58 * [MoeSpec]
    assert config.eos_token_ids == {1, 7, 9}
    assert (config.windows, config.sparse, config.has_position_axes) == ((None,), False, False)


def test_extensions_show_in_the_config(checkpoint):
    assert read_model_spec(checkpoint("window")).windows == (8, None)
    assert read_model_spec(checkpoint("v32")).sparse
    assert read_model_spec(checkpoint("mrope")).has_position_axes


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "mamba"}, 'model_type is "mamba"'),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, r"quantised \(bitsandbytes\)"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 3, "group_size": 128}}, "bits is 3"),
        ({"quantization_config": {"quant_method": "awq", "version": "GEMV"}}, 'version is "gemv"'),
        ({"quantization_config": {"quant_method": "compressed-tensors", "format": "marlin-24"}}, "marlin-24"),
        ({"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}}, 'quant_algo is "NVFP4_AWQ"'),
        ({"quantization_config": {"quant_algo": "NVFP4", "group_size": 32}}, "group_size is 32"),
        ({"hidden_act": "gelu"}, 'hidden_act is "gelu"'),
        ({"kv_lora_rank": None}, "kv_lora_rank is missing"),
        ({"hidden_size": "48"}, 'hidden_size is "48"'),
        ({"qk_rope_head_dim": 11}, "qk_rope_head_dim is 11"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, 'rope_type is "dynamic"'),
        ({"rope_parameters": YARN | {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ({"rope_scaling": {"type": "longrope", "short_factor": [1] * 6, "long_factor": [2] * 5}}, "long_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"mrope_section": [1, 1, 1]}, "add up to the 6"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding_window is missing"),
        ({"scoring_func": "softmax"}, "scoring_func"),
        ({"topk_method": "greedy"}, "topk_method"),
        ({"moe_layer_freq": 2}, "moe_layer_freq"),
        ({"n_group": 5}, "n_group is 5"),
        ({"num_experts_per_tok": 7}, "only 6 to choose from"),
        ({"model_type": "deepseek_v32"}, "q_lora_rank is missing"),
        ({"model_type": "deepseek_v32", "q_lora_rank": 8, "indexer_rope_interleave": True}, "indexer_rope_interleave"),
        ({"v_head_dim": 16}, r"kv_b_proj.weight has shape \[72, 24\], but config.json calls for \[78, 24\]"),
        ({"attention_bias": True}, "lack model.layers.0.self_attn.kv_a_proj_with_mqa.bias"),
    ],
)
def test_a_config_that_cannot_run_is_refused_by_name(copy_of, changes, cause):
    folder = copy_of("experts")
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ModelError, match=cause):
        load(folder)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model.norm.weight": None}, "lack model.norm.weight"),
        ({"model.norm.weight": torch.ones(48).to(torch.float8_e4m3fn)}, "stored as torch.float8_e4m3fn"),
        ({"model.layers.1.self_attn.sinks": torch.ones(3)}, "hold model.layers.1.self_attn.sinks"),
    ],
)
def test_weights_that_cannot_run_are_refused_by_name(copy_of, changes, cause):
    folder = copy_of("dense")
    edit_weights(folder, changes)
    with pytest.raises(ModelError, match=cause):
        load(folder)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_cut_or_missing_file_is_named(copy_of, name):
    path = copy_of("dense") / name
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ModelError, match=name):
        load(path.parent)
    path.unlink()
    with pytest.raises(ModelError, match=name):
        load(path.parent)


def test_a_sparse_model_refuses_expanded_prefill(checkpoint):
    with pytest.raises(ModelError, match="--prefill-form absorbed"):
        load(checkpoint("v32"), prefill_form="expanded")


@pytest.mark.parametrize(("tensor_for_each_expert", "indexed"), [(True, True), (False, True), (True, False)])
def test_shards_load_and_a_missing_one_is_named(checkpoint, tmp_path, tensor_for_each_expert, indexed):
    model = load_oracle(checkpoint("experts"))
    model.save_pretrained(tmp_path, max_shard_size="100KB", save_original_format=tensor_for_each_expert)
    if not indexed:
        (tmp_path / "model.safetensors.index.json").unlink()
    assert_near(run_steps(load(tmp_path), [TOKENS])[0], oracle_logprobs(checkpoint("experts"), TOKENS))
    next(tmp_path.glob("model-00002-*")).unlink()
    with pytest.raises(ModelError, match="lacks model-00002-of"):
        load(tmp_path)


@pytest.mark.parametrize("as_exponents", [False, True])
def test_fp8_weights_take_their_blocks_scales(copy_of, tmp_path, as_exponents):
    """Blocks of 16 by 32 leave ragged edges, as DeepSeek-V3's do."""
    folder = copy_of("experts")
    stored = {}
    dequantized = {}
    for name, weight in load_file(folder / "model.safetensors").items():
        if "proj" in name:
            scales = torch.rand(-(-len(weight) // 16), -(-weight.shape[1] // 32)) / 100 + 0.002
            exponents = torch.randint(118, 122, scales.shape)
            each = torch.kron(2.0 ** (exponents - 127) if as_exponents else scales, torch.ones(16, 32))
            each = each[: len(weight), : weight.shape[1]]
            scales = exponents.byte() if as_exponents else scales
            stored |= {name: (weight / each).clamp(-448, 448).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
            dequantized[name] = stored[name].float() * each
    edit_weights(in_floats := shutil.copytree(folder, tmp_path / "in_floats"), dequantized)
    edit_weights(folder, stored)
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [16, 32]})
    assert_near(run_steps(load(folder), [TOKENS])[0], oracle_logprobs(in_floats, TOKENS))
    edit_weights(folder, {name: tensor.int() for name, tensor in stored.items() if name.endswith("scale_inv")})
    with pytest.raises(ModelError, match=r"scale_inv is stored as torch\.int32"):
        load(folder)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pytorch_file_loads_unless_it_holds_code(checkpoint, copy_of, zipped):
    folder = copy_of("minicpm3")
    torch.save(
        load_file(folder / "model.safetensors"), folder / "pytorch_model.bin", _use_new_zipfile_serialization=zipped
    )
    (folder / "model.safetensors").unlink()
    assert_near(run_steps(load(folder), [TOKENS])[0], oracle_logprobs(checkpoint("minicpm3"), TOKENS))
    torch.save({"model.norm.weight": json.JSONDecoder}, folder / "pytorch_model.bin")
    with pytest.raises(ModelError, match="no code from a checkpoint is run"):
        load(folder)


@pytest.mark.parametrize("kind", FAMILIES)
def test_the_config_tells_how_many_weights_there_are(checkpoint, kind):
    tensors = load_file(checkpoint(kind) / "model.safetensors")
    assert sizes_of(read_model_spec(checkpoint(kind))).total == matrix_values(tensors)


@pytest.mark.parametrize("model_type", FULL_SIZE)
def test_a_family_at_full_size_has_the_matrices_of_transformers(tmp_path, model_type):
    """transformers' default config for each is a published model's."""
    config = transformers.AutoConfig.for_model(model_type, **{"head_dim": 128} if model_type == "glm4_moe" else {})
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        tensors = dict(auto_class(config).from_config(config).named_parameters())
    assert sizes_of(read_model_spec(tmp_path)).total == matrix_values(tensors)


@pytest.mark.parametrize(("context", "factors"), [(16, "short_factor"), (None, "long_factor")])
def test_longrope_chooses_its_factors_once_from_the_context(tmp_path, context, factors):
    rope = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 5.0, 9.0]}
    settings = {"original_max_position_embeddings": 16, "rope_theta": 20.0}
    folder = write_checkpoint(tmp_path / "both", "phi3", rope_scaling=rope, **settings)
    fixed = rope | dict.fromkeys(("short_factor", "long_factor"), rope[factors])
    expected = oracle_logprobs(write_checkpoint(tmp_path / "fixed", "phi3", rope_scaling=fixed, **settings), TOKENS)
    engine = Engine.load(str(folder), max_model_len=context, dtype="float32", kv_cache_tokens=64)
    [answer] = engine.generate([Request(TOKENS, max_tokens=1, prompt_logprobs=0)])
    assert_near(torch.tensor([score.logprob for score in answer.prompt_scores]), expected[range(11), TOKENS[1:]])


def test_only_declared_next_token_prediction_layers_are_skipped(copy_of):
    folder = copy_of("dense")
    edit_weights(folder, {"model.layers.2.eh_proj.weight": torch.ones(48, 96)})
    edit_json(folder / "config.json", num_nextn_predict_layers=0)
    with pytest.raises(ModelError, match=r"hold model\.layers\.2\.eh_proj"):
        load(folder)
    edit_json(folder / "config.json", num_nextn_predict_layers=1)
    assert len(load(folder).layers) == 2


def test_a_tied_head_is_packed_once_even_if_stored_twice(copy_of):
    folder = copy_of("dense")
    edit_weights(folder, {"lm_head.weight": load_file(folder / "model.safetensors")["model.embed_tokens.weight"]})
    decoder = load(folder)
    assert decoder.lm_head.weight is decoder.embedding.weight


def test_dummy_weights_need_only_the_config_and_repeat(checkpoint, tmp_path):
    shutil.copy(checkpoint("v32") / "config.json", tmp_path)
    first, second = (run_steps(load(tmp_path, dummy=True), [TOKENS])[0] for _ in range(2))
    assert torch.equal(first, second)
    assert 0.5 < first.std() < 2


def test_a_large_tensor_is_read_in_pieces_and_a_short_last_one_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("latentserve.model.weights.files.PIECE_BYTES", 64)
    (tmp_path / "data").write_bytes(bytes(range(256)))
    assert read_bytes(tmp_path / "data", 5, 200).tolist() == list(range(5, 205))
    with pytest.raises(ModelError, match="cut short while it was being read"):
        read_bytes(tmp_path / "data", 60, 200)
