"""The engine as a guest in another program, and what warm-up must leave ready."""

import gc
import os
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch

from latentserve.kernels import masks
from latentserve.kernels.cpu.runtime import jit
from latentserve.kernels.triton.runtime.interpreter import InterpretingLauncher
from latentserve.model.layers.rope import POSITIONS_AT_ONCE
from latentserve.service.diagnostics.timing import torch_threads
from latentserve.service.engine.engine import Engine
from latentserve.service.engine.request import Request, Sampling
from tests.model.checkpoints import oracle_logprobs, write_checkpoint
from tests.service.requests import MASKS, request, tokens


def test_loading_leaves_torchs_threads_alone(checkpoint):
    with torch_threads(3):
        Engine.load(str(checkpoint("dense")), threads=2)
        assert torch.get_num_threads() == 3


def test_an_engine_loaded_in_inference_mode_runs_outside_it(checkpoint):
    with torch.inference_mode():
        engine = Engine.load(str(checkpoint("dense")), max_model_len=8)
        (inside,) = engine.generate([Request([5, 6], 10**400, Sampling(top_k=10**400))])
    assert engine.generate([Request([5, 6], 6.0, Sampling(torch.tensor(0.0)))])[0].tokens == inside.tokens


def test_a_dropped_engine_is_freed_at_once_even_if_its_backend_lives_on(new_engine):
    engine = new_engine()
    engine.generate([request(20)])
    cache = weakref.ref(engine.executor.runner.cache[0].rows)
    gc.disable()
    try:
        del engine
        assert cache() is None
    finally:
        gc.enable()


def test_the_rope_table_is_worked_out_only_as_far_as_requests_reach(tmp_path):
    folder = write_checkpoint(tmp_path, max_position_embeddings=131_072)
    engine = Engine.load(str(folder), dtype="float32", max_model_len=64)
    ids = tokens(3)
    far = [0, 2000, 2001]
    assert engine.decoder.ropes.num_filled == POSITIONS_AT_ONCE
    (scored,) = engine.generate([Request(ids, 0, prompt_logprobs=0, positions=far)])
    expected = oracle_logprobs(folder, ids, np.tri(3), far)[[0, 1], ids[1:]]
    assert scored.prompt_logprobs[1:] == pytest.approx(expected.tolist(), abs=1e-3)


def varied_batches(lengths):
    """Yield batches of requests: single prompts of these lengths, and then every kind of mask."""
    by_head = masks.dense(np.random.default_rng(0).random((3, 9, 9)) < 0.7)
    sampled = {"sampling": Sampling(1.0, top_p=0.9, presence_penalty=1), "top_logprobs": 2, "max_tokens": 2}
    yield from ([request(length, length, max_tokens=2)] for length in lengths)
    yield [request(9 + index, mask=mask, prompt_logprobs=1, **sampled) for index, mask in enumerate(MASKS)]
    yield [Request(tokens(9), 2, mask=by_head, positions=range(3, 12), return_hidden_states=True, return_logits=True)]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("dense", {"prefill_form": "expanded"}),
        ("window", {"quantization": "int8"}),
        ("qwen3_moe", {}),
        ("gemma4_text", {}),
    ],
)
def test_no_cpu_kernel_compiles_after_warm_up(tmp_path, monkeypatch, kind, options):
    engine = Engine.load(str(write_checkpoint(tmp_path, kind, num_attention_heads=3, num_key_value_heads=3)), **options)
    build = jit.build
    used = set()
    monkeypatch.setattr(jit, "build", lambda *key: used.add(key) or build(*key))
    engine.warm_up()
    warmed = set(used)
    for requests in varied_batches([1, 2, 257, 900]):
        engine.generate(requests)
    assert used == warmed
    assert len(warmed) > 5


@pytest.mark.skipif(torch.cuda.is_available(), reason="it watches the interpreter")
@pytest.mark.parametrize("kind", ["experts", "qwen3"])
def test_no_triton_kernel_compiles_after_warm_up(tmp_path, monkeypatch, kind):
    def variant(name, value):
        """Return what Triton compiles anew for: a constant, an argument's type, or a pointer's alignment."""
        if torch.is_tensor(value):
            return name, value.dtype, name.endswith("_ptr") and value.data_ptr() % 16 == 0
        return name, type(value) if name.islower() else value

    def start(self, function, grid, arguments):
        used.add((function.__name__, *(variant(*pair) for pair in arguments.items())))
        original_start(self, function, grid, arguments)

    settings = {"num_attention_heads": 3, "num_key_value_heads": 3, "num_hidden_layers": 1, "first_k_dense_replace": 0}
    engine = Engine.load(str(write_checkpoint(tmp_path, kind, **settings)), attention_backend="triton")
    original_start = InterpretingLauncher.start
    used = set()
    monkeypatch.setattr(InterpretingLauncher, "start", start)
    engine.decoder.backend.interpreted = False
    engine.warm_up()
    warmed = set(used)
    for requests in varied_batches([1, 17]):
        engine.generate(requests)
    assert used == warmed
    assert len(warmed) > 5


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_the_gpu_images_settings_refuse_to_start_with_no_card(checkpoint):
    command = [sys.executable, "-m", "latentserve.service", "serve", checkpoint("dense"), "--port", "0"]
    settings = {"LATENTSERVE_ATTENTION_BACKEND": "triton", "TRITON_INTERPRET": "0"}
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith("Error: The triton backend found no usable")
