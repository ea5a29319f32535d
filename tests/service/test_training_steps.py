"""An update keeps a small training step, and the adapters that the flags and the queued requests have."""

import copy

import pytest
import torch

from latentserve.model.encoders.encoder import EncoderInput
from latentserve.model.errors import ModelError
from latentserve.service.engine.engine import Engine
from latentserve.service.engine.request import Completion, Request
from tests.model.adapters import changed, nudged, write_adapter
from tests.model.checkpoints import edit_json, load_oracle
from tests.model.encoders import write_encoder
from tests.service.requests import alone, bits, request, run, tokens
from tests.service.test_updates import load

IDS = tokens(200)


def in_bf16(source, folder):
    """As most models are published: bf16, but for the norms."""
    return changed(source, folder, lambda name, tensor: tensor if "norm" in name else tensor.bfloat16())


def test_one_adamw_step_at_1e_6_moves_the_logprobs_as_it_moves_the_trainers(checkpoint, tmp_path):
    published = in_bf16(checkpoint("llama"), tmp_path / "published")
    engine = Engine.load(published, threads=1, kv_cache_tokens=256, enable_weight_updates=True)
    policy = copy.deepcopy(load_oracle(published))
    optimizer = torch.optim.AdamW(policy.parameters(), lr=1e-6)

    def trainers():
        return policy(torch.tensor([IDS])).logits[0].log_softmax(-1)[range(199), IDS[1:]].sum()

    def ours():
        return sum(run(engine, [Request(IDS, 0, prompt_logprobs=0)])[0].prompt_logprobs[1:])

    ours_before, trainers_before = ours(), trainers()
    trainers_before.neg().backward()
    optimizer.step()
    policy.save_pretrained(tmp_path / "stepped")
    engine.update_weights(tmp_path / "stepped")
    assert ours() - ours_before == pytest.approx((trainers() - trainers_before).item(), rel=0.1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_an_update_is_rounded_only_if_a_flag_asks(checkpoint, tmp_path, dtype):
    finer = changed(checkpoint("dense"), tmp_path / "finer", lambda _, tensor: (1.05 * tensor).to(dtype))
    engine = load(checkpoint("dense"), dtype="auto")
    before = engine.fingerprint.name
    with pytest.raises(ModelError, match=rf"{dtype} weights.*--dtype float32"):
        engine.update_weights(finer)
    assert engine.fingerprint.name == before
    assert engine.update_weights(in_bf16(finer, tmp_path / "bf16")) != before
    for flags in ({"dtype": "bfloat16"}, {"dtype": "auto", "quantization": "int8"}):
        assert load(checkpoint("dense"), **flags).update_weights(finer) == load(finer, **flags).fingerprint.name


def test_a_new_checkpoint_gets_the_bare_adapter_of_the_flags_and_no_other(checkpoint, tmp_path):
    flagged, posted = (write_adapter(checkpoint("dense"), tmp_path / str(n), lora_alpha=n)[0] for n in (8, 16))
    new, asked = nudged(checkpoint("dense"), tmp_path / "new"), [request(20)]
    engine, fresh = (load(folder, lora=str(flagged)) for folder in (checkpoint("dense"), new))
    assert engine.update_weights(new) == fresh.fingerprint.name
    assert alone(engine, asked) == alone(fresh, asked) != alone(load(new), asked)
    assert engine.update_weights(posted) != engine.update_weights(new) == fresh.fingerprint.name
    edit_json(flagged / "adapter_config.json", lora_alpha=3)
    with pytest.raises(ModelError, match=r"adapter of --lora .* now holds another"):
        engine.update_weights(new)
    assert engine.update_weights(flagged) == engine.update_weights(new) != fresh.fingerprint.name


@pytest.mark.parametrize("changes", [("unload", "update"), ("update", "unload"), ("replace", "update")], ids=str)
def test_a_queued_request_keeps_its_adapter_through_an_update(checkpoint, tmp_path, changes):
    first, second = (write_adapter(checkpoint("dense"), tmp_path / str(n), lora_alpha=n)[0] for n in (8, 16))
    new = nudged(checkpoint("dense"), tmp_path / "new")
    engine = load(checkpoint("dense"), lora=[f"a={first}"], max_num_seqs=1)
    actions = {
        "unload": lambda: engine.unload_adapter("a"),
        "replace": lambda: engine.load_adapter("a", second),
        "update": lambda: engine.update_weights(new),
    }
    running, adapted, plain = request(20, seed=1), request(20, adapter="a"), request(20)
    expected = alone(engine, [running, adapted]) + alone(load(new), [plain])
    completions = {one: Completion(one) for one in (running, adapted, plain)}
    for count, event in enumerate(engine.stream(completions)):
        completions[event.request].add(event)
        for change in changes if count == 0 else ():
            actions[change]()
    assert list(map(bits, completions.values())) == expected


def test_taking_updates_leaves_an_embedders_vectors_as_they_are(checkpoint, tmp_path):
    embedder = write_encoder(tmp_path, "qwen3", {"pooling_mode": "lasttoken"})
    engines = [
        load(checkpoint("dense"), dtype="auto", embedding_model=embedder, enable_weight_updates=updates)
        for updates in (False, True)
    ]
    without, with_updates = (
        engine.encoders["embedding"].encode([EncoderInput(IDS[:9])]).tolist() for engine in engines
    )
    assert without == with_updates
