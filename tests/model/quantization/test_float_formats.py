"""FP8 and NVFP4 checkpoints, as DeepSeek, ModelOpt and compressed-tensors write them."""

import json
import re
from functools import partial

import pytest
import torch
from compressed_tensors.compressors.nvfp4.base import NVFP4PackedCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from safetensors.torch import load_file, save_file

from latentserve.model.errors import ModelError
from latentserve.model.families.registry import read_model_spec
from latentserve.model.loader.checkpoint import Checkpoint
from latentserve.model.sizes import sizes_of
from latentserve.service.engine.engine import Engine
from tests.conftest import shared_backend
from tests.model.adapters import assert_adapter_as_in_peft, changed, trained
from tests.model.checkpoints import edit_json, load_oracle, oracle_logprobs, write_checkpoint
from tests.model.quantization.rewriting import MLA, SIZES, rewrite
from tests.model.steps import assert_near, load_decoder, random_tokens, run_steps
from tests.service.requests import RECURRENT_MASKS, alone, bits, mixed_requests, run

TOKENS = random_tokens(20)
FP8 = torch.float8_e4m3fn
SCHEME = preset_name_to_scheme("NVFP4A16", ["Linear"])


def compressed_nvfp4(weight):
    """Packed and decoded by compressed-tensors."""
    whole = (448 * 6 / weight.abs().max()).view(1)
    scales = (weight.unflatten(1, (-1, 16)).abs().amax(dim=2) / 6 * whole).to(FP8).float()
    given = {"weight": weight, "weight_scale": scales, "weight_global_scale": whole}
    stored = NVFP4PackedCompressor.compress(given, SCHEME)
    floats = unpack_fp4_from_uint8(stored["weight_packed"], *weight.shape, dtype=torch.float32)
    values = dequantize(floats, scales, args=SCHEME.weights, global_scale=whole, dtype=torch.float32)
    return stored | {"input_global_scale": torch.ones(1)}, values


def modelopt_nvfp4(weight):
    stored, values = compressed_nvfp4(weight)
    renamed = {"weight": stored["weight_packed"], "weight_scale": stored["weight_scale"], "input_scale": torch.ones(())}
    return renamed | {"weight_scale_2": 1 / stored["weight_global_scale"][0]}, values


def modelopt_fp8(weight):
    scale = weight.abs().max() / 448
    floats = (weight / scale).to(FP8)
    return {"weight": floats, "weight_scale": scale, "input_scale": torch.ones(())}, floats.float() * scale


def tiled_fp8(weight):
    """Tiles of 32 by 32, in the last two axes."""
    *stack, rows, columns = weight.shape
    scales = torch.rand(*stack, -(-rows // 32), -(-columns // 32)) / 100 + 0.002
    each = scales.repeat_interleave(32, -2).repeat_interleave(32, -1)[..., :rows, :columns]
    floats = (weight / each).clamp(-448, 448).to(FP8)
    return {"weight": floats, "weight_scale_inv": scales}, floats.float() * each


def mixed(name):
    return modelopt_fp8 if "attn" in name else modelopt_nvfp4


TILED = {"quant_method": "fp8", "weight_block_size": [32, 32]}
MIXED_LAYERS = {"model.layers.0.linear_attn": {"quant_algo": "FP8"}, "lm_head": {"quant_algo": "W4A16_NVFP4"}}
GROUPS = {"group_0": SCHEME.model_dump(mode="json")}
FORMATS = {  # the tiny model, what its config says, and how each module is written
    "compressed-tensors' NVFP4": (
        "experts",
        {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized", "config_groups": GROUPS},
        lambda name: compressed_nvfp4,
    ),
    "ModelOpt's NVFP4": ("experts", {"quant_method": "modelopt", "quant_algo": "NVFP4"}, lambda name: modelopt_nvfp4),
    "ModelOpt's FP8, with no method": ("experts", {"quant_algo": "FP8"}, lambda name: modelopt_fp8),
    "ModelOpt's mix": ("qwen3_5_text", {"quant_algo": "MIXED_PRECISION", "quantized_layers": MIXED_LAYERS}, mixed),
    "DeepSeek's FP8": ("experts", TILED, lambda name: tiled_fp8),
}


def write(folder, case):
    """Write the checkpoint to `quantized`, and its values to `dequantized`. Some merged modules stay in floats."""
    kind, config, writer = FORMATS[case]

    def quantize(name, weight):
        if not re.search(r"(_proj|in_proj_qkv|lm_head)\.weight", name):
            return None
        stored, values = writer(name)(weight)
        return {name.removesuffix("weight") + ending: tensor for ending, tensor in stored.items()}, values

    quantized = write_checkpoint(folder / "quantized", kind, **MLA if kind == "experts" else SIZES)
    return rewrite(quantized, folder / "dequantized", config, quantize)


def logprobs(folder, backend):
    return run_steps(load_decoder(folder, backend), [TOKENS])[0]


@pytest.mark.parametrize("case", FORMATS)
def test_a_format_has_its_decoders_values_and_runs_as_them(case, tmp_path):
    plain = write(tmp_path, case)
    source = Checkpoint(tmp_path / "quantized")
    for name, values in plain.items():
        torch.testing.assert_close(source.tensor(name, *values.shape), values, rtol=3e-7, atol=0)
    assert source.values("lm_head.weight", 320, 64).form.bits == (8 if "FP8" in case else 4)
    assert_near(
        logprobs(tmp_path / "quantized", shared_backend("reference")), oracle_logprobs(tmp_path / "dequantized", TOKENS)
    )


def test_a_mixed_file_runs_on_the_tuned_backends(tuned, tmp_path):
    write(tmp_path, "ModelOpt's mix")
    error = logprobs(tmp_path / "quantized", tuned) - oracle_logprobs(tmp_path / "dequantized", TOKENS)
    assert error.abs().median() < (0.03 if tuned.name == "cpu" else 1e-4)


def test_fp8_is_exact_on_a_cpu_and_quantization_rounds_it_like_its_floats(tmp_path):
    write(tmp_path, "DeepSeek's FP8")
    assert_near(
        logprobs(tmp_path / "quantized", shared_backend("cpu")), oracle_logprobs(tmp_path / "dequantized", TOKENS)
    )
    for quantization in ("int8", "int4"):
        quantized, dequantized = (tmp_path / name for name in ("quantized", "dequantized"))
        backend = shared_backend("cpu", quantization=quantization)
        assert torch.equal(logprobs(quantized, backend), logprobs(dequantized, backend))
        assert sizes_of(read_model_spec(quantized)).bytes(quantization) == sizes_of(read_model_spec(dequantized)).bytes(
            quantization
        )


def test_a_checkpoint_may_say_so_only_in_hf_quant_config(tmp_path):
    write(tmp_path, "ModelOpt's NVFP4")
    edit_json(tmp_path / "quantized" / "config.json", quantization_config=None)
    (beside := tmp_path / "quantized" / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    assert_near(
        logprobs(tmp_path / "quantized", shared_backend("reference")), oracle_logprobs(tmp_path / "dequantized", TOKENS)
    )
    beside.write_text('{"quantization": {"quant_algo": "W4A8_AWQ"}}')
    with pytest.raises(ModelError, match=r'hf_quant_config\.json: quant_algo is "W4A8_AWQ"'):
        read_model_spec(tmp_path / "quantized")


def test_qwen3_vls_transposed_experts_keep_their_tiles_scales(tmp_path):
    source = write_checkpoint(tmp_path / "source", "qwen3_vl_moe", **SIZES, moe_intermediate_size=48)
    state = load_oracle(source).state_dict()

    def quantize(name, weight):
        if ".experts." not in name:
            return None
        stored, values = tiled_fp8(state[name].mT)
        return {name: stored["weight"], f"{name}_scale_inv": stored["weight_scale_inv"]}, values.mT

    rewrite(
        quantized := changed(source, tmp_path / "quantized", lambda _, tensor: tensor),
        tmp_path / "dequantized",
        TILED,
        quantize,
    )
    assert_near(logprobs(quantized, shared_backend("reference")), oracle_logprobs(tmp_path / "dequantized", TOKENS))


@pytest.mark.parametrize(("case", "name"), [("DeepSeek's FP8", "weight"), ("ModelOpt's NVFP4", "weight_scale")])
def test_a_nan_code_is_refused(tmp_path, case, name):
    write(tmp_path, case)
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "quantized" / "model.safetensors").items()}
    tensors[f"lm_head.{name}"][3, 1] = torch.nan
    save_file(tensors, tmp_path / "quantized" / "model.safetensors")
    with pytest.raises(ModelError, match=f"lm_head.{name} holds NaN"):
        logprobs(tmp_path / "quantized", shared_backend("reference"))


# Two layers, each with attention of 4 * 256 * 256 weights and an MLP of 3 * 256 * 512, and two tables of 1,024 * 256.
LLAMA = {"model_type": "llama", "hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 2}
LLAMA |= {"num_hidden_layers": 2, "vocab_size": 1024, "max_position_embeddings": 64}
ATTENTION = 262_144
MLP = 393_216
TABLE = 262_144
MLPS_AND_HEAD = dict.fromkeys(("model.layers.0.mlp", "model.layers.1.mlp", "lm_head"), MIXED_LAYERS["lm_head"])


@pytest.mark.parametrize(
    ("settings", "size"),
    [
        ({"quant_method": "fp8"}, 2 * (ATTENTION + MLP) * 8.25 + 2 * TABLE * 16),
        (
            {"quant_method": "fp8", "modules_to_not_convert": ["model.layers.1.self_attn", "mlp.gate"]},
            (ATTENTION + 2 * MLP) * 8.25 + (ATTENTION + 2 * TABLE) * 16,
        ),
        (
            {"quant_algo": "NVFP4", "ignore": ["model.language_model.layers.0*", "*.self_attn.*"]},
            MLP * 4.625 + (MLP + 2 * ATTENTION + 2 * TABLE) * 16,
        ),
        (
            {"quant_method": "compressed-tensors", "config_groups": GROUPS, "ignore": ["re:.*self_attn.*"]},
            2 * MLP * 4.625 + 2 * (ATTENTION + TABLE) * 16,
        ),
        (
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": MLPS_AND_HEAD},
            (2 * MLP + TABLE) * 4.625 + (2 * ATTENTION + TABLE) * 16,
        ),
    ],
)
def test_a_size_counts_the_modules_that_were_left_in_floats(tmp_path, settings, size):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"quantization_config": settings}))
    assert sizes_of(read_model_spec(tmp_path)).bytes(None) == size / 8  # from bits


def test_answers_have_the_same_bits_alone_and_together(tmp_path):
    write(tmp_path, "ModelOpt's mix")
    new = partial(Engine.load, str(tmp_path / "quantized"), kv_cache_tokens=1024)
    requests = mixed_requests(6, RECURRENT_MASKS)
    expected = alone(new(threads=1, enable_prefix_caching=False), requests)
    assert list(map(bits, run(new(threads=2, max_num_batched_tokens=37), requests))) == expected


def test_an_adapter_on_fp8_gives_pefts_logprobs(tmp_path):
    write(tmp_path, "DeepSeek's FP8")
    model = trained(tmp_path / "dequantized", tmp_path / "adapter", target_modules="all-linear")
    assert_adapter_as_in_peft(tmp_path / "quantized", tmp_path / "adapter", model)
