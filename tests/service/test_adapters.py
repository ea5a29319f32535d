"""Adapters that peft saves, applied row by row."""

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
from tests.model.gguf_files import Type, write_gguf
from tests.model.test_gguf import WIDE
from tests.service.requests import MASKS, RECURRENT_MASKS, alone, bits, mixed_requests, request, run, tokens
from tests.service.test_speculation import eager, guess_from
from tests.service.test_updates import load

IDS = tokens(30)
ALL = {"target_modules": "all-linear"}
STACKS = {"target_modules": ["o_proj"], "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}
WHOLES = {"target_modules": ["q_proj"], "bias": "all", "modules_to_save": ["lm_head", "input_layernorm"]}


def scores(engine, names, ids=IDS):
    completions = run(engine, [Request(ids, 0, prompt_logprobs=0, adapter=name) for name in names])
    return [torch.tensor(one.prompt_logprobs[1:]) for one in completions]


def assert_as_peft(actual, model, ids=IDS, tolerance=1e-3):
    with torch.no_grad():
        expected = model(input_ids=torch.tensor([ids])).logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("low_rank", ALL | {"use_rslora": True, "rank_pattern": {"kv_b_proj": 7}, "alpha_pattern": {"o_proj": 3}}),
        ("dense", {"target_modules": ["embed_tokens", "lm_head", "kv_b_proj"]}),
        ("v32", ALL),
        ("gpt_oss", STACKS | {"alpha_pattern": {"gate_up_proj": 5}}),
        ("granitemoe", STACKS | {"target_parameters": ["experts.gate_up_proj"]}),
        ("phi3", ALL),
        ("gemma4_text", ALL),
        ("qwen3_next", ALL),
        ("qwen2", WHOLES),
    ],
)
def test_an_adapter_matches_peft_beside_the_base(checkpoint, tmp_path, kind, settings):
    model = trained(checkpoint(kind), tmp_path, **settings)
    own, plain = scores(load(checkpoint(kind), dtype="float32", lora=[f"a={tmp_path}"]), ["a", ""])
    assert_as_peft(own, model)
    torch.testing.assert_close(plain, oracle_logprobs(checkpoint(kind), IDS)[range(29), IDS[1:]], atol=1e-3, rtol=0)
    assert (own - plain).abs().max() > 0.1


@pytest.mark.parametrize(
    "options",
    [{"attention_backend": name} for name in ("reference", "triton")] + [{"prefill_form": "expanded"}],
    ids=str,
)
def test_other_backends_and_forms_match_peft(checkpoint, tmp_path, options):
    model = trained(checkpoint("experts"), tmp_path, r=2, **ALL)
    (own,) = scores(load(checkpoint("experts"), dtype="float32", lora=str(tmp_path), **options), [""], IDS[:3])
    assert_as_peft(own, model, IDS[:3])


def test_older_layouts_of_experts_are_the_same_adapter(checkpoint, tmp_path):
    """One with a module for each expert, and one in which inputs and outputs have changed places."""
    model = trained(checkpoint("experts"), tmp_path / "new", **STACKS)
    tensors = load_file(tmp_path / "new" / "adapter_model.safetensors")
    each, crossed = ({name: one for name, one in tensors.items() if "experts" not in name} for _ in range(2))
    at = "base_model.model.model.layers.1.mlp.experts"
    for module, parts in ((f"{at}.base_layer", ("gate_proj", "up_proj")), (at, ("down_proj",))):
        a, b = (
            tensors[f"{module}.lora_A.weight"].unflatten(0, (12, 4)),
            tensors[f"{module}.lora_B.weight"].unflatten(1, (4, 12)),
        )
        crossed[f"{module}.lora_A.weight"] = b.permute(2, 1, 0).flatten(0, 1)
        crossed[f"{module}.lora_B.weight"] = a.permute(2, 1, 0).flatten(1)
        for expert in range(12):
            for part, rows in zip(parts, b[..., expert].chunk(len(parts)), strict=True):
                each |= {f"{at}.{expert}.{part}.lora_A.weight": a[expert], f"{at}.{expert}.{part}.lora_B.weight": rows}
    config = json.loads((tmp_path / "new" / "adapter_config.json").read_text()) | {"peft_version": "0.18.1"}
    for name, own in {"each": each, "crossed": crossed}.items():
        (folder := tmp_path / name).mkdir()
        save_file({key: one.contiguous().clone() for key, one in own.items()}, folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps(config))
        assert_as_peft(*scores(load(checkpoint("experts"), dtype="float32", lora=str(folder)), [""]), model)


def test_on_a_gguf_file_whose_keys_and_values_cannot_be_fused(tmp_path, monkeypatch):
    monkeypatch.setattr("latentserve.model.loader.gguf_folder.cache_folder", lambda: tmp_path)
    source = write_checkpoint(tmp_path / "source", "llama", **WIDE | {"rope_parameters": {"rope_theta": 500.0}})
    file, held = write_gguf(source, tmp_path / "own.gguf", lambda name: Type.Q8_0 if "0.attn_v" in name else Type.F32)
    values = torch.from_numpy(gguf.dequantize(*held["blk.0.attn_v.weight"]))
    source = changed(source, tmp_path / "same", lambda name, own: values if "0.self_attn.v_proj.w" in name else own)
    model = trained(source, tmp_path / "adapter", spread=0.05, **ALL)
    own, plain = scores(load(file, dtype="float32", lora=[f"a={tmp_path / 'adapter'}"]), ["a", ""])
    assert_as_peft(own, model, tolerance=0.05)  # the values' weights and inputs are rounded to 8 bits
    assert (own - plain).abs().max() > 0.5


def test_a_converted_model_takes_an_adapter_for_its_source(tmp_path):
    source = write_llama(tmp_path / "llama", num_attention_heads=6, num_key_value_heads=2)
    convert(str(source), tmp_path / "converted")
    engine = load(tmp_path / "converted", dtype="float32")
    engine.weights.registry.origin = replace(engine.weights.registry.origin, is_default=True)
    for settings in (ALL, {"target_modules": ["v_proj"], "modules_to_save": ["k_proj", "q_proj"]}):
        model = trained(source, tmp_path / "adapter", **settings)
        engine.update_weights(tmp_path / "adapter")
        assert_as_peft(*scores(engine, [""]), model)


@pytest.mark.parametrize(("kind", "quantization"), [("experts", None), ("qwen3_next", "int4"), ("llama", "int8")])
def test_eight_in_a_batch_give_their_own_bits_and_the_base_keeps_its(
    checkpoint, tmp_path, monkeypatch, kind, quantization
):
    model = checkpoint(kind)
    for seed in range(8):
        trained(model, tmp_path / str(seed), seed, **{"r": 16} | (ALL if seed else WHOLES | {"bias": "none"}))
    options = {"lora": [f"{seed}={tmp_path / str(seed)}" for seed in range(8)], "quantization": quantization}
    asked = mixed_requests(18, RECURRENT_MASKS if kind == "qwen3_next" else tuple(MASKS))
    asked = [replace(one, adapter=["", *"01234567"][index % 9]) for index, one in enumerate(asked)]
    expected = alone(load(model, **options, enable_prefix_caching=False, speculative_tokens=0), asked)
    assert expected[::9] == alone(load(model, quantization=quantization), asked[::9])
    texts = [[*one.prompt, *(token.id for token in own[0])] for one, own in zip(asked, expected, strict=True)]
    guess_from(monkeypatch, texts, wrong=0.3)
    engine = eager(load(model, **options, threads=2, max_num_batched_tokens=23, kv_cache_tokens=512))
    for _ in range(2):
        assert list(map(bits, run(engine, asked))) == expected
    assert engine.speculator.num_accepted_tokens and engine.scheduler.stats.prefix_cache_hits


def test_a_step_too_small_for_bf16_still_moves_the_logprobs(checkpoint, tmp_path):
    model, ids = (
        trained(checkpoint("llama"), tmp_path, spread=0, r=16, lora_alpha=32, **ALL),
        torch.tensor([tokens(1000)]),
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def theirs():
        return model(input_ids=ids).logits[0].log_softmax(-1)[range(999), ids[0, 1:]]

    (before := theirs()).mean().neg().backward()
    optimizer.step()
    model.save_pretrained(tmp_path)
    moved = (theirs() - before).detach()
    ours = torch.sub(*scores(load(checkpoint("llama"), lora=[f"a={tmp_path}"]), ["a", ""], ids[0].tolist()))
    assert float(ours @ moved / (moved @ moved)) == pytest.approx(1, abs=0.1)


def test_requests_keep_the_adapter_that_they_came_to(checkpoint, tmp_path):
    first, second = (write_adapter(checkpoint("dense"), tmp_path / str(n), lora_alpha=n)[0] for n in (8, 16))
    engine, asked = load(checkpoint("dense"), lora=[f"a={first}"]), request(20, adapter="a")
    (expected,), completion = alone(engine, [asked]), Completion(asked)
    for count, event in enumerate(engine.stream([asked])):
        completion.add(event)
        if count == 0:
            engine.load_adapter("a", second)
            engine.unload_adapter("a")
    assert bits(completion) == expected and not engine.weights.registry.adapters
    engine.add(asked)
    assert [event.error_field for event in engine.step()] == ["model"]


def test_a_new_checkpoint_keeps_the_named_adapters_or_changes_nothing(checkpoint, tmp_path):
    adapter, new = write_adapter(checkpoint("dense"), tmp_path)[0], nudged(checkpoint("dense"), tmp_path / "new")
    engine, fresh = (load(folder, lora=[f"a={adapter}"]) for folder in (checkpoint("dense"), new))
    engine.update_weights(new)
    edit_json(adapter / "adapter_config.json", lora_alpha=1234)
    with pytest.raises(ModelError, match=r"adapter 'a' .* now holds another"):
        engine.update_weights(checkpoint("dense"))
    edit_json(adapter / "adapter_config.json", r=3)
    with pytest.raises(ModelError, match=r"adapter 'a' .* gives it rank 3"):
        engine.update_weights(checkpoint("dense"))
    assert engine.fingerprints == fresh.fingerprints and torch.equal(*scores(engine, ["a"]), *scores(fresh, ["a"]))


def test_the_flag_tells_a_name_from_a_folder(tmp_path, monkeypatch):
    (tmp_path / "lr=1").mkdir()
    monkeypatch.chdir(tmp_path)
    assert EngineOptions(lora=["lr=1", "a=b=c d"]).adapters == {"": "lr=1", "a": "b=c d"}
    with pytest.raises(ValueError, match="NAME=FOLDER"):
        EngineOptions(lora=["a", "b"])
