"""One server with several models: loading on demand, making room, and saying which model is meant."""

import re
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest

from latentserve.service.engine.engine import Engine
from latentserve.service.engine.options import EngineOptions
from tests.end_to_end.servers import refusal, wait_until
from tests.model.adapters import write_adapter
from tests.model.checkpoints import edit_json
from tests.model.encoders import MEAN, write_encoder
from tests.service.requests import tokens

BODY = {"prompt": tokens(20), "max_tokens": 6, "ignore_eos": True, "logprobs": True}


def options(folder, **flags):
    return EngineOptions(str(folder), dtype="float32", threads=1, **flags)


@pytest.fixture
def others(checkpoint):
    return [("moe", options(checkpoint("experts"))), ("llama", options(checkpoint("llama")))]


def loaded(client):
    return [model["id"] for model in client.get("/v1/models").json()["data"] if model["loaded"]]


def bits(client, **body):
    answer = client.answer(**BODY | body)
    return answer["token_ids"], answer["logprobs"], answer["system_fingerprint"]


def metric(client, name, model):
    return float(re.search(rf'^latentserve_{name}{{model="{model}"}} (\S+)', client.get("/metrics").text, re.M)[1])


def test_each_model_gives_its_own_bits_and_the_least_recently_used_makes_room(start, others, checkpoint):
    alone = {kind: bits(start(checkpoint(kind)).running()) for kind in ("dense", "experts", "llama")}
    assert len(set(map(str, alone.values()))) == 3
    client = start(others=others, max_loaded_models=2).running()
    unloaded = client.get("/v1/models/moe").json()
    assert (unloaded["loaded"], unloaded["capabilities"], unloaded["system_fingerprint"]) == (False, ["chat"], None)
    assert loaded(client) == ["tiny"]
    for name, kind, expected in [
        ("moe", "experts", ["tiny", "moe"]),
        (None, "dense", ["tiny", "moe"]),
        ("llama", "llama", ["tiny", "llama"]),
        ("moe", "experts", ["moe", "llama"]),
        (None, "dense", ["tiny", "moe"]),
    ]:
        assert (bits(client, model=name), loaded(client)) == (alone[kind], expected)
    assert client.get("/v1/models/moe").json()["max_model_len"] == unloaded["max_model_len"]
    assert [metric(client, "generation_tokens_total", name) for name in ("tiny", "moe", "llama")] == [12, 12, 6]
    assert [metric(client, name, "llama") for name in ("model_loaded", "model_loads_total")] == [0, 1]
    for name in ("other", str(checkpoint("experts"))):
        assert (
            "'tiny', 'moe', 'llama'" in refusal(client.post("/generate", json=BODY | {"model": name}), 404)["message"]
        )


def test_an_unloaded_model_leaves_no_engine_and_no_thread(start, others):
    (name, moe), _ = others
    held = start(others=[(name, replace(moe, threads=3))], max_loaded_models=1).ready()
    client = held.client
    first = weakref.ref(held.engine.decoder.backend)
    del held.engine
    before = set(threading.enumerate())
    client.answer("/v1/completions", model="moe", prompt="a", max_tokens=2, structured_outputs={"regex": "a+"})
    followers = [thread for thread in set(threading.enumerate()) - before if "follow" in thread.name]
    second = weakref.ref(held.server.state.loaded["moe"].engines.backend)
    children = psutil.Process().children()
    assert first() is None and len(followers) == 2
    bits(client)
    assert second() is None and not any(thread.is_alive() for thread in followers)
    assert len(psutil.Process().children()) == len(children) - 1  # the one that tries its grammars


def test_others_go_on_while_one_loads_and_its_requests_share_the_load(start, others, monkeypatch):
    held = start(others=others)
    client = held.running()
    warming = threading.Event()
    finish = threading.Event()
    held.stack.callback(finish.set)
    monkeypatch.setattr(Engine, "warm_up", lambda _: (warming.set(), finish.wait()))
    with ThreadPoolExecutor(2) as pool:
        waiting = [pool.submit(bits, client, model="moe") for _ in range(2)]
        wait_until(warming.is_set)
        try:
            assert len(client.events(**BODY)) >= 6 and held.status("/ready") == 200
            assert not any(future.done() for future in waiting)
        finally:
            finish.set()
        assert waiting[0].result() == waiting[1].result()
    assert metric(client, "model_loads_total", "moe") == 1


def test_a_busy_model_finishes_its_requests_and_takes_no_more_before_it_makes_room(start, others):
    held = start(others=others, max_loaded_models=1).ready()
    client = held.client

    def waiting_for(name):
        return sum(job.model == name for job in held.server.state.jobs.open.copy())

    with ThreadPoolExecutor(3) as pool:
        try:
            running = pool.submit(bits, client)
            wait_until(held.open_count)
            other = pool.submit(bits, client, model="moe")
            wait_until(lambda: held.server.registry._leaving)
            later = pool.submit(bits, client)
            wait_until(lambda: waiting_for("tiny") == 2)
            assert loaded(client) == ["tiny"] and held.open_count() == 1
        finally:
            held.go.set()
        assert running.result() == later.result() != other.result()
    assert metric(client, "model_loads_total", "tiny") == 2


def test_a_client_that_leaves_unloads_nothing(start, others):
    held = start(others=others, max_loaded_models=1).ready()
    held.open_request(**BODY)
    connection = held.send("/generate", **BODY, model="moe")
    wait_until(lambda: held.server.registry._leaving)
    connection.close()
    wait_until(lambda: not held.server.registry.is_loading)
    held.go.set()
    bits(held.client)
    assert [metric(held.client, "model_loads_total", name) for name in ("tiny", "moe")] == [1, 0]


def test_a_failed_load_fails_only_its_own_requests(start, checkpoint, tmp_path):
    damaged = shutil.copytree(checkpoint("experts"), tmp_path / "damaged")
    (damaged / "model.safetensors").write_bytes(b"0")
    client = start(others=[("damaged", options(damaged)), ("absent", options(tmp_path / "absent"))]).running()
    for name, cause in (("damaged", "model.safetensors"), ("absent", "is not a folder")):
        error = refusal(client.post("/generate", json=BODY | {"model": name}), 500)
        assert error["code"] == "model_load_failed" and f"'{name}'" in error["message"] and cause in error["message"]
    assert bits(client) and client.get("/health").status_code == 200 and loaded(client) == ["tiny"]
    assert metric(client, "model_load_failures_total", "damaged") == 1
    shutil.copy(checkpoint("experts") / "model.safetensors", damaged)
    assert bits(client, model="damaged")


def test_an_idle_model_is_unloaded_but_not_the_first(start, others):
    client = start(others=others, idle_unload_seconds=0.05).running()
    assert bits(client) != bits(client, model="moe")
    wait_until(lambda: loaded(client) == ["tiny"])


def test_encoders_and_adapters_load_by_their_names(start, checkpoint, tmp_path):
    embedder = options(write_encoder(tmp_path / "e", "bert", MEAN), prefix_cache_dir=str(tmp_path))
    reranker = options(write_encoder(tmp_path / "r", "bert"))
    adapter = write_adapter(checkpoint("experts"), tmp_path / "a")[0]
    moe = options(checkpoint("experts"), lora=[f"tuned={adapter}"])
    client = start(others=[("rank", reranker), ("embed", embedder), ("moe", moe)], max_loaded_models=1).running()
    assert client.get("/v1/models/tuned").json()["parent"] == "moe"
    assert refusal(client.post("/generate", json=BODY | {"model": "embed"}), 404)["code"] == "model_not_found"
    assert loaded(client) == ["tiny"]
    assert client.answer("/v1/embeddings", input="a")["model"] == "embed"
    assert client.answer("/rerank", query="a", documents=["b"])["model"] == "rank"
    assert bits(client, model="tuned") != bits(client, model="moe") and loaded(client) == ["moe", "tuned"]
    assert metric(client, "encoded_texts_total", "embed") == 1
    assert client.get("/diagnostics/kernels?model=embed").json()["model"] == "embed"
    assert client.answer("/diagnostics/trace", model="moe", prompt=[5, 6]) and loaded(client) == ["moe", "tuned"]


def test_a_model_with_a_posted_adapter_stays_loaded(start, checkpoint, tmp_path):
    adapter = str(write_adapter(checkpoint("experts"), tmp_path / "a")[0])
    moe = options(checkpoint("experts"), enable_weight_updates=True)
    client = start(others=[("moe", moe)], max_loaded_models=1).running()
    load = {"lora_name": "tuned", "lora_path": adapter}
    assert "enable_weight_updates" in refusal(client.post("/v1/load_lora_adapter", json=load))["message"]
    taken = load | {"model": "moe", "lora_name": "tiny"}
    assert "already has the name" in refusal(client.post("/v1/load_lora_adapter", json=taken))["message"]
    assert client.answer("/v1/load_lora_adapter", **load, model="moe")["model"] == "moe"
    assert refusal(client.post("/generate", json=BODY), 503)["code"] == "no_room_for_model"
    assert client.answer("/v1/unload_lora_adapter", lora_name="tuned")["model"] == "moe"
    assert bits(client) and loaded(client) == ["tiny"]


@pytest.mark.parametrize("limit", ["stated", "the machine's"])
def test_a_memory_limit_makes_room(start, others, checkpoint, tmp_path, monkeypatch, limit):
    """A tiny model counts as 0.15 GB and its cache, so 0.45 GB holds two."""
    monkeypatch.setattr("latentserve.service.engine.machine.used_memory", lambda _: 0)
    flags = {"max_memory_gb": 0.45} if limit == "stated" else {}
    if not flags:
        monkeypatch.setattr("latentserve.service.engine.machine.available_memory", lambda: 450_000_000)
    huge = shutil.copytree(checkpoint("llama"), tmp_path / "huge")
    edit_json(huge / "config.json", vocab_size=2**23)
    models = [(name, replace(model, **flags)) for name, model in [*others, ("huge", options(huge))]]
    client = start(others=models, engine=flags).running()
    assert bits(client, model="moe") and loaded(client) == ["tiny", "moe"]
    assert bits(client, model="llama") and loaded(client) == ["moe", "llama"]
    assert "give it more memory" in refusal(client.post("/generate", json=BODY | {"model": "huge"}), 500)["message"]
    assert loaded(client) == ["moe", "llama"]  # nothing is unloaded for a model that could never fit
