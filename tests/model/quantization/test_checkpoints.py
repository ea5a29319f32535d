"""Quantised safetensors, beside transformers on the values that each format stands for."""

import re

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.base import PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from latentserve.model.errors import ModelError
from latentserve.model.loader.checkpoint import Checkpoint
from tests.conftest import shared_backend
from tests.model.checkpoints import edit_json, oracle_logprobs, write_checkpoint
from tests.model.quantization.rewriting import MLA, SIZES, rewrite
from tests.model.steps import assert_near, load_decoder, random_tokens, run_steps

TOKENS = random_tokens(20)
GROUP = 32


def drawn(outputs, inputs, bits, symmetric=False, group=GROUP):
    codes = torch.randint(2**bits, (outputs, inputs))
    shape = (outputs, inputs // group)
    zeros = torch.randint(-2, 3, shape) * (not symmetric) + 2 ** (bits - 1)
    return codes, ((torch.rand(shape) + 0.5) * 3 / 2**bits / inputs**0.5).half(), zeros


def in_words(codes, bits, places=None):
    """Pack codes into int32 words, along the last axis."""
    each = codes.unflatten(-1, (-1, 32 // bits))
    return (each[..., places or slice(None)] << torch.arange(0, 32, bits)).sum(-1).int().contiguous()


def awq(outputs, inputs):
    (codes, scales, zeros) = drawn(outputs, inputs, 4)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    stored = {"qweight": in_words(codes.T, 4, order), "qzeros": in_words(zeros.T, 4, order), "scales": scales.T}
    return stored, (codes - zeros.repeat_interleave(GROUP, 1)) * scales.float().repeat_interleave(GROUP, 1)


def gptq(bits, symmetric, reordered):
    def write(outputs, inputs):
        codes, scales, zeros = drawn(outputs, inputs, bits, symmetric)
        shuffled = torch.randperm(inputs, generator=torch.Generator().manual_seed(0))
        groups = (shuffled if reordered else torch.arange(inputs)) // GROUP
        stored = {"qweight": in_words(codes, bits).T, "qzeros": in_words(zeros.T - 1, bits), "scales": scales.T}
        stored |= {"g_idx": groups.int(), "bias": torch.zeros(outputs)}
        return stored, (codes - zeros[:, groups]) * scales.float()[:, groups]

    return {"quant_method": "gptq", "bits": bits, "group_size": GROUP, "desc_act": reordered}, write


def compressed(**settings):
    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**settings))

    def write(outputs, inputs):
        bits = settings["num_bits"]
        _, scales, zeros = drawn(outputs, inputs, bits, settings["symmetric"], settings.get("group_size", inputs))
        given = {"weight": torch.randn(outputs, inputs) / inputs**0.5, "weight_scale": scales.float()}
        stored = PackedQuantizationCompressor.compress(
            given | {"weight_zero_point": (zeros - 2 ** (bits - 1)).to(torch.int8)}, scheme
        )
        return stored, PackedQuantizationCompressor.decompress(stored, scheme)["weight"]

    return {"quant_method": "compressed-tensors", "config_groups": {"0": scheme.model_dump(mode="json")}}, write


def bytes_by(dtype, method, rows):
    def write(outputs, inputs):
        codes = (30 * torch.randn(outputs, inputs)).clamp(-128, 127).to(dtype)
        scales = torch.rand(outputs if rows else 1, 1)
        scales = ((scales + 0.5) / 30 / inputs**0.5).bfloat16()
        stored = {"weight": codes, "input_scale": torch.ones(1), "weight_scale": scales if rows else scales[0, 0]}
        return stored, codes.float() * scales.float()

    return {"quant_method": method}, write


FORMATS = {
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM"}, awq),
    "gptq": gptq(4, symmetric=True, reordered=False),
    "gptq, reordered": gptq(4, symmetric=False, reordered=True),
    "gptq, 8 bits": gptq(8, symmetric=False, reordered=False),
    "packed int4": compressed(num_bits=4, symmetric=False, strategy="group", group_size=GROUP),
    "packed int8": compressed(num_bits=8, symmetric=True, strategy="channel"),
    "int8": bytes_by(torch.int8, "compressed-tensors", rows=True),
    "fp8 by channel": bytes_by(torch.float8_e4m3fn, "compressed-tensors", rows=True),
    "fp8 by tensor": bytes_by(torch.float8_e4m3fn, "fp8", rows=False),
}


def write_quantized(folder, name):
    """MLA with experts. As in DeepSeek's AWQ releases, `kv_a_proj_with_mqa` is left in floats."""
    config, write = FORMATS[name]

    def changed(name, weight):
        if re.search(r"_proj\.weight", name):
            stored, values = write(*weight.shape)
            return {name.removesuffix("weight") + ending: tensor for ending, tensor in stored.items()}, values
        return None

    return rewrite(write_checkpoint(folder / "quantized", "experts", **MLA), folder / "dequantized", config, changed)


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_unpacks_to_its_values_and_runs_as_them(name, tmp_path):
    plain = write_quantized(tmp_path, name)
    source = Checkpoint(tmp_path / "quantized")
    assert all(source.tensor(tensor_name, *values.shape).equal(values) for tensor_name, values in plain.items())
    ours = run_steps(load_decoder(tmp_path / "quantized", shared_backend("reference")), [TOKENS])[0]
    assert_near(ours, oracle_logprobs(tmp_path / "dequantized", TOKENS))


def test_a_reordered_file_runs_on_the_tuned_backends(tuned, tmp_path):
    write_quantized(tmp_path, "gptq, reordered")
    error = run_steps(load_decoder(tmp_path / "quantized", tuned), [TOKENS])[0] - oracle_logprobs(
        tmp_path / "dequantized", TOKENS
    )
    assert error.abs().median() < (0.03 if tuned.name == "cpu" else 1e-4)


def test_gpt_oss_loads_as_it_is_published(tmp_path):
    def changed(name, weight):
        if not re.search(r"experts\..*_proj$", name):
            return None
        shape = len(weight), weight.shape[2], weight.shape[1] // 32
        codes = torch.randint(256, (*shape, 16)).byte()
        exponents = torch.randint(120, 124, shape).byte()
        values = convert_moe_packed_tensors(codes, exponents, dtype=torch.float32)
        return {f"{name}_blocks": codes, f"{name}_scales": exponents}, values

    quantized = write_checkpoint(tmp_path / "quantized", "gpt_oss", **SIZES)
    rewrite(quantized, tmp_path / "dequantized", {"quant_method": "mxfp4"}, changed)
    ours = run_steps(load_decoder(quantized, shared_backend("reference")), [TOKENS])[0]
    assert_near(ours, oracle_logprobs(tmp_path / "dequantized", TOKENS))


@pytest.mark.parametrize(
    ("changes", "cause"), [({"group_size": 64}, r"qzeros has shape .* does not fit"), ({"bits": 8}, "does not fit")]
)
def test_tensors_that_belie_their_config_are_refused(tmp_path, changes, cause):
    write_quantized(tmp_path, "gptq")
    edit_json(tmp_path / "quantized" / "config.json", quantization_config=FORMATS["gptq"][0] | changes)
    with pytest.raises(ModelError, match=cause):
        Checkpoint(tmp_path / "quantized")
