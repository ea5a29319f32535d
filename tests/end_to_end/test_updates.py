"""Weight updates and LoRA adapters, through their routes."""

import math
import shutil
from concurrent.futures import ThreadPoolExecutor

import torch
from safetensors.torch import save_file

from latentserve.service.engine.engine import Engine
from tests.end_to_end.servers import refusal, serving
from tests.model.adapters import nudged, write_adapter
from tests.model.checkpoints import edit_json, write_checkpoint
from tests.service.requests import tokens

ROUTE = "/update_weights_from_disk"
BODY = {"prompt": tokens(40), "max_tokens": 30, "ignore_eos": True, "logprobs": True, "prompt_logprobs": True}


def test_the_route_is_off_unless_asked_for(server):
    assert server.post(ROUTE, json={"model_path": "."}).status_code == 404


def test_under_load_each_answer_is_whole_from_the_weights_that_it_names(checkpoint, tmp_path):
    folders = [nudged(checkpoint("dense"), tmp_path / "new"), checkpoint("dense")]
    with serving(folders[1], tmp_path / "log", "--enable-weight-updates") as server, ThreadPoolExecutor(4) as clients:

        def ask(_=None):
            answer = server.answer(**BODY)
            return answer["system_fingerprint"], (*answer["prompt_logprobs"], *answer["logprobs"])

        quiet = dict(server.answer(ROUTE, model_path=str(folder)) and ask() for folder in folders)
        assert [*quiet] == [
            Engine.load(folder, dtype="float32", kv_cache_tokens=64).fingerprint.name for folder in folders
        ]
        seen = set()
        for folder in folders * 3:
            answers = clients.map(ask, range(12))
            assert server.answer(ROUTE, model_path=str(folder))["system_fingerprint"] == ask()[0]
            seen |= set(answers)
        assert seen == set(quiet.items()) and len(set(quiet.values())) == 2
        refused = server.post(ROUTE, json={"model_path": str(checkpoint("qwen3"))})
        assert (refused.status_code, refused.json()["error"]["param"], ask()[0]) == (400, "model_path", [*quiet][1])


def test_sglangs_body_is_taken_unless_it_asks_for_more(checkpoint, start):
    server = start(engine={"enable_weight_updates": True}).running()
    body = {"model_path": str(checkpoint("dense")), "load_format": None, "abort_all_requests": False}
    assert server.answer(ROUTE, **body, weight_version=None, is_async=False, flush_cache=True)["success"]
    assert refusal(server.post(ROUTE, json=body | {"abort_all_requests": True}))["param"] == "abort_all_requests"


def test_what_cannot_be_trusted_is_a_400_and_changes_nothing(checkpoint, tmp_path, start, monkeypatch):
    served = shutil.copytree(checkpoint("dense"), tmp_path / "served")
    server = start(served, engine={"enable_weight_updates": True}).running()
    new = nudged(served, tmp_path / "new")
    before = server.answer(**BODY)

    def refused(folder):
        return refusal(server.post(ROUTE, json={"model_path": str(folder)}))["message"]

    adapter = write_adapter(served, tmp_path / "good")[0]
    assert "gives it rank 8" in refused(write_adapter(served, tmp_path / "wrong", r=8)[0])
    save_file({}, (empty := shutil.copytree(adapter, tmp_path / "empty")) / "adapter_model.safetensors")
    assert "holds no tensors" in refused(empty)
    edit_json((deep := write_checkpoint(tmp_path / "deep", num_hidden_layers=3)) / "config.json", num_hidden_layers=2)
    assert "hold model.layers.2." in refused(deep)
    with monkeypatch.context() as patch:
        patch.setattr("latentserve.service.engine.machine.available_memory", lambda: 1000)
        assert "GB of memory is free" in refused(new)
    shutil.copy(nudged(served, tmp_path / "nan", math.nan) / "model.safetensors", served)
    save_file({"model.norm.weight": torch.ones(48)}, adapter / "adapter_model.safetensors")
    assert "does not hold them now" in refused(adapter)
    after = server.answer(**BODY)
    assert [after[name] == before[name] for name in ("system_fingerprint", "logprobs")] == [True, True]


def test_adapters_are_loaded_chosen_by_name_and_unloaded(checkpoint, tmp_path, start):
    first, second = (write_adapter(checkpoint("dense"), tmp_path / f"lr={n} b", lora_alpha=n)[0] for n in (8, 16))
    server = start(engine={"enable_weight_updates": True, "lora": [f"first={first}"]}).running()
    loaded = server.answer("/v1/load_lora_adapter", lora_name="second", lora_path=str(second))
    listed = {
        model["id"]: (model["system_fingerprint"], model["parent"]) for model in server.get("/v1/models").json()["data"]
    }
    answers = {name: server.answer(**BODY, model=name) for name in ("tiny", "first", "second")}
    assert listed == {
        name: (answer["system_fingerprint"], None if name == "tiny" else "tiny") for name, answer in answers.items()
    }
    assert listed["second"][0] == loaded["system_fingerprint"] and len({*listed.values()}) == 3
    assert len({str(answer["logprobs"]) for answer in answers.values()}) == 3
    assert not any(answer["usage"]["cached_tokens"] for answer in answers.values())
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    for route in ("/v1/chat/completions", "/v1/messages"):
        answer = server.answer(route, **chat, model="second")
        assert (answer["model"], answer["system_fingerprint"]) == ("second", listed["second"][0])
        assert "name as model" in server.post(route, json=chat | {"lora_path": str(first)}).json()["error"]["message"]
    scored = server.answer("/score", prompt=BODY["prompt"][:9], candidates=[BODY["prompt"][9:]], model="first")
    assert scored["scores"][0]["token_logprobs"] == answers["first"]["prompt_logprobs"][9:]
    for name, path in (("first", second), ("tiny", second), ("third", tmp_path)):
        assert server.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": str(path)}).status_code == 400
    server.answer("/v1/load_lora_adapter", lora_name="first", lora_path=str(second), load_inplace=True)
    assert server.answer(**BODY, model="first")["logprobs"] == answers["second"]["logprobs"]
    unloading = [server.post("/v1/unload_lora_adapter", json={"lora_name": "second"}).status_code for _ in range(2)]
    assert [*unloading, server.post("/generate", json=BODY | {"model": "second"}).status_code] == [200, 404, 404]


def test_the_revision_is_that_of_the_weights_being_served(checkpoint, tmp_path, start):
    first, second = (shutil.copytree(checkpoint("dense"), tmp_path / "snapshots" / (digit * 40)) for digit in "12")
    server = start(first, engine={"enable_weight_updates": True}).running()
    revisions = [server.get("/v1/models/tiny").json()["revision"]]
    for folder in (nudged(first, tmp_path / "snapshots" / "step-1"), second):
        server.answer(ROUTE, model_path=str(folder))
        revisions.append(server.get("/v1/models/tiny").json()["revision"])
    assert revisions == ["1" * 40, None, "2" * 40]
