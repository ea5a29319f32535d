"""LoRA adapters that peft saves, applied row by row in one batch."""

import json
from dataclasses import replace

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file

from latentserve.model.errors import ModelError
from latentserve.model.loader.convert import convert
from latentserve.service.engine.options import EngineOptions
from latentserve.service.engine.request import Completion, Request
from tests.model.adapters import changed, nudged, trained, write_adapter
from tests.model.checkpoints import edit_json, oracle_logprobs, write_checkpoint, write_llama
from tests.model.gguf_files import WIDE, Type, write_gguf
from tests.service.engine.speculation import always_speculating, propose_from
from tests.service.requests import (
    MASKS,
    RECURRENT_MASKS,
    alone,
    bits,
    load_engine,
    mixed_requests,
    request,
    run,
    together,
    tokens,
    whole_texts,
)

IDS = tokens(30)
ALL_LINEAR = {"target_modules": "all-linear"}
EXPERTS = {"target_modules": ["o_proj"], "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}
WHOLE_TENSORS = {"target_modules": ["q_proj"], "bias": "all", "modules_to_save": ["lm_head", "input_layernorm"]}


def scores(engine, adapter_names, ids=IDS):
    """Score the tokens under each adapter, in one batch."""
    completions = run(engine, [Request(ids, 0, prompt_logprobs=0, adapter=name) for name in adapter_names])
    return [torch.tensor(completion.prompt_logprobs[1:]) for completion in completions]


def peft_scores(model, ids):
    return model(input_ids=torch.tensor([ids])).logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]]


def assert_as_peft(actual, model, ids=IDS, tolerance=1e-3):
    with torch.no_grad():
        torch.testing.assert_close(actual, peft_scores(model, ids), atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (
            "low_rank",
            ALL_LINEAR | {"use_rslora": True, "rank_pattern": {"kv_b_proj": 7}, "alpha_pattern": {"o_proj": 3}},
        ),
        ("dense", {"target_modules": ["embed_tokens", "lm_head", "kv_b_proj"]}),
        ("v32", ALL_LINEAR),
        ("gpt_oss", EXPERTS | {"alpha_pattern": {"gate_up_proj": 5}}),
        ("granitemoe", EXPERTS | {"target_parameters": ["experts.gate_up_proj"]}),
        ("phi3", ALL_LINEAR),
        ("gemma4_text", ALL_LINEAR),
        ("qwen3_next", ALL_LINEAR),
        ("qwen2", WHOLE_TENSORS),
    ],
)
def test_an_adapter_matches_peft_beside_the_base(checkpoint, tmp_path, kind, settings):
    model = trained(checkpoint(kind), tmp_path, **settings)
    adapted, base = scores(load_engine(checkpoint(kind), dtype="float32", lora=[f"a={tmp_path}"]), ["a", ""])
    assert_as_peft(adapted, model)
    torch.testing.assert_close(base, oracle_logprobs(checkpoint(kind), IDS)[range(29), IDS[1:]], atol=1e-3, rtol=0)
    assert (adapted - base).abs().max() > 0.1


@pytest.mark.parametrize(
    "options",
    [{"attention_backend": "reference"}, {"attention_backend": "triton"}, {"prefill_form": "expanded"}],
    ids=str,
)
def test_other_backends_and_forms_match_peft(checkpoint, tmp_path, options):
    model = trained(checkpoint("experts"), tmp_path, r=2, **ALL_LINEAR)
    engine = load_engine(checkpoint("experts"), dtype="float32", lora=str(tmp_path), **options)
    assert_as_peft(*scores(engine, [""], IDS[:3]), model, IDS[:3])


def test_older_layouts_of_experts_are_the_same_adapter(checkpoint, tmp_path):
    """One layout has a module for each expert, and in the other the inputs and outputs have changed places."""
    model = trained(checkpoint("experts"), tmp_path / "new", **EXPERTS)
    tensors = load_file(tmp_path / "new" / "adapter_model.safetensors")
    per_expert = {name: tensor for name, tensor in tensors.items() if "experts" not in name}
    transposed = dict(per_expert)
    prefix = "base_model.model.model.layers.1.mlp.experts"
    for module, projections in ((f"{prefix}.base_layer", ("gate_proj", "up_proj")), (prefix, ("down_proj",))):
        a = tensors[f"{module}.lora_A.weight"].unflatten(0, (12, 4))
        b = tensors[f"{module}.lora_B.weight"].unflatten(1, (4, 12))
        transposed[f"{module}.lora_A.weight"] = b.permute(2, 1, 0).flatten(0, 1)
        transposed[f"{module}.lora_B.weight"] = a.permute(2, 1, 0).flatten(1)
        for expert in range(12):
            for projection, rows in zip(projections, b[..., expert].chunk(len(projections)), strict=True):
                per_expert[f"{prefix}.{expert}.{projection}.lora_A.weight"] = a[expert]
                per_expert[f"{prefix}.{expert}.{projection}.lora_B.weight"] = rows
    config = json.loads((tmp_path / "new" / "adapter_config.json").read_text()) | {"peft_version": "0.18.1"}
    for folder, layout in {tmp_path / "per_expert": per_expert, tmp_path / "transposed": transposed}.items():
        folder.mkdir()
        copies = {name: tensor.contiguous().clone() for name, tensor in layout.items()}
        save_file(copies, folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps(config))
        assert_as_peft(*scores(load_engine(checkpoint("experts"), dtype="float32", lora=str(folder)), [""]), model)


def test_an_adapter_on_a_gguf_file_whose_keys_and_values_cannot_be_fused(tmp_path, monkeypatch):
    monkeypatch.setattr("latentserve.model.loader.gguf.cache_folder", lambda: tmp_path)
    source = write_checkpoint(tmp_path / "source", "llama", **WIDE | {"rope_parameters": {"rope_theta": 500.0}})
    file, written = write_gguf(source, tmp_path / "a.gguf", lambda name: Type.Q8_0 if "0.attn_v" in name else Type.F32)
    values = torch.from_numpy(gguf.dequantize(*written["blk.0.attn_v.weight"]))
    same = changed(source, tmp_path / "same", lambda name, tensor: values if "0.self_attn.v_proj.w" in name else tensor)
    model = trained(same, tmp_path / "adapter", spread=0.05, **ALL_LINEAR)
    adapted, base = scores(load_engine(file, dtype="float32", lora=[f"a={tmp_path / 'adapter'}"]), ["a", ""])
    assert_as_peft(adapted, model, tolerance=0.05)  # the values' weights and inputs are rounded to 8 bits
    assert (adapted - base).abs().max() > 0.5


def test_a_converted_model_takes_an_adapter_for_its_source(tmp_path):
    source = write_llama(tmp_path / "llama", num_attention_heads=6, num_key_value_heads=2)
    convert(str(source), tmp_path / "converted")
    engine = load_engine(tmp_path / "converted", dtype="float32")
    registry = engine.weights.registry
    registry.origin = replace(registry.origin, is_default=True)
    for settings in (ALL_LINEAR, {"target_modules": ["v_proj"], "modules_to_save": ["k_proj", "q_proj"]}):
        model = trained(source, tmp_path / "adapter", **settings)
        engine.update_weights(tmp_path / "adapter")
        assert_as_peft(*scores(engine, [""]), model)


@pytest.mark.parametrize(("kind", "quantization"), [("experts", None), ("qwen3_next", "int4"), ("llama", "int8")])
def test_eight_adapters_and_the_base_keep_their_bits_in_one_batch(
    checkpoint, tmp_path, monkeypatch, kind, quantization
):
    model = checkpoint(kind)
    trained(model, tmp_path / "0", 0, r=16, **WHOLE_TENSORS | {"bias": "none"})
    for seed in range(1, 8):
        trained(model, tmp_path / str(seed), seed, r=16, **ALL_LINEAR)
    options = {"lora": [f"{seed}={tmp_path / str(seed)}" for seed in range(8)], "quantization": quantization}
    requests = mixed_requests(18, RECURRENT_MASKS if kind == "qwen3_next" else tuple(MASKS))
    requests = [replace(asked, adapter=["", *"01234567"][index % 9]) for index, asked in enumerate(requests)]
    expected = alone(load_engine(model, **options, enable_prefix_caching=False, speculative_tokens=0), requests)
    assert expected[::9] == alone(load_engine(model, quantization=quantization), requests[::9])
    propose_from(monkeypatch, whole_texts(requests, expected), error_rate=0.3)
    engine = load_engine(model, **options, threads=2, max_num_batched_tokens=23, kv_cache_tokens=512)
    always_speculating(engine)
    for _ in range(2):
        assert together(engine, requests) == expected
    assert engine.speculator.num_accepted_tokens
    assert engine.scheduler.stats.prefix_cache_hits


def test_a_training_step_too_small_for_bf16_still_moves_the_logprobs(checkpoint, tmp_path):
    ids = tokens(1000)
    model = trained(checkpoint("llama"), tmp_path, spread=0, r=16, lora_alpha=32, **ALL_LINEAR)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    before = peft_scores(model, ids)
    before.mean().neg().backward()
    optimizer.step()
    model.save_pretrained(tmp_path)
    moved = (peft_scores(model, ids) - before).detach()
    adapted, base = scores(load_engine(checkpoint("llama"), lora=[f"a={tmp_path}"]), ["a", ""], ids)
    assert float((adapted - base) @ moved / (moved @ moved)) == pytest.approx(1, abs=0.1)


def test_a_running_request_keeps_the_adapter_that_it_began_with(checkpoint, tmp_path):
    first, second = (write_adapter(checkpoint("dense"), tmp_path / str(n), lora_alpha=n)[0] for n in (8, 16))
    engine = load_engine(checkpoint("dense"), lora=[f"a={first}"])
    asked = request(20, adapter="a")
    (expected,) = alone(engine, [asked])
    completion = Completion(asked)
    for count, event in enumerate(engine.stream([asked])):
        completion.add(event)
        if count == 0:
            engine.load_adapter("a", second)
            engine.unload_adapter("a")
    assert bits(completion) == expected
    assert not engine.weights.registry.adapters
    engine.add(asked)
    assert [event.error_field for event in engine.step()] == ["model"]


def test_a_new_checkpoint_keeps_the_named_adapters_or_changes_nothing(checkpoint, tmp_path):
    adapter, _ = write_adapter(checkpoint("dense"), tmp_path)
    new = nudged(checkpoint("dense"), tmp_path / "new")
    engine = load_engine(checkpoint("dense"), lora=[f"a={adapter}"])
    fresh = load_engine(new, lora=[f"a={adapter}"])
    engine.update_weights(new)
    edit_json(adapter / "adapter_config.json", lora_alpha=1234)
    with pytest.raises(ModelError, match=r"adapter 'a' .* now holds another"):
        engine.update_weights(checkpoint("dense"))
    edit_json(adapter / "adapter_config.json", r=3)
    with pytest.raises(ModelError, match=r"adapter 'a' .* gives it rank 3"):
        engine.update_weights(checkpoint("dense"))
    assert engine.fingerprints == fresh.fingerprints
    assert torch.equal(*scores(engine, ["a"]), *scores(fresh, ["a"]))


@pytest.mark.parametrize("setting", [{"use_dora": True}, {"init_lora_weights": "pissa"}, {"peft_type": "IA3"}])
def test_a_peft_setting_that_we_lack_is_refused_by_name(checkpoint, tmp_path, setting):
    adapter, _ = write_adapter(checkpoint("dense"), tmp_path, **setting)
    with pytest.raises(ModelError, match=min(setting)):
        load_engine(checkpoint("dense"), lora=str(adapter))


def test_an_adapter_for_another_model_is_refused(checkpoint, tmp_path):
    adapter, _ = write_adapter(checkpoint("llama"), tmp_path)
    with pytest.raises(ModelError, match=r"lora_B.* has shape"):
        load_engine(checkpoint("dense")).update_weights(adapter)


def test_the_flag_tells_a_name_from_a_folder(tmp_path, monkeypatch):
    (tmp_path / "lr=1").mkdir()
    monkeypatch.chdir(tmp_path)
    assert EngineOptions(lora=["lr=1", "a=b=c d"]).adapters == {"": "lr=1", "a": "b=c d"}
    with pytest.raises(ValueError, match="NAME=FOLDER"):
        EngineOptions(lora=["a", "b"])
