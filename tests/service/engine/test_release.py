"""The release's digests: one set of bits on every processor, which are near transformers' values."""

import math
from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from latentserve.kernels.cpu.gemm.packing import Packed
from latentserve.model import portable_math
from latentserve.model.release import DIGESTS
from latentserve.service.diagnostics.same_bits import CONFIGS, agreements, answers, write_model
from tests.conftest import shared_backend
from tests.kernels.processors import NARROWER, run_for, x86_only
from tests.model.checkpoints import load_oracle, oracle_logprobs
from tests.model.steps import load_decoder, run_steps
from tests.service.command_line import run


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_the_hosts_build_gives_the_releases_digests(quantization):
    found = {agreement.case: agreement.digest for agreement in agreements(quantization, threads=2)}
    assert found == {case: digest for case, digest in DIGESTS.items() if case.endswith(quantization or "bfloat16")}


@x86_only
def test_an_avx2_build_gives_them_too():
    printed = run_for(*NARROWER[0], "-m", "tests.digests")
    assert all(digest in printed for digest in DIGESTS.values())


def packed_in(part):
    """Yield every packed weight inside a part of a decoder."""
    if isinstance(part, Packed):
        yield part
    elif isinstance(part, tuple) or type(part).__module__.startswith("latentserve.model"):
        for child in part if isinstance(part, tuple) else vars(part).values():
            yield from packed_in(child)


def round_as(decoder, folder):
    """Put in a checkpoint the decoder's own rounding of each row of its layers, found as the nearest that it holds."""
    unpacked = [decoder.backend.unpack(weight).values.float().flatten(0, -2) for weight in packed_in(decoder.layers)]
    tensors = load_file(folder / "model.safetensors")
    for name, weight in tensors.items():
        if name.endswith(("_proj.weight", "_mqa.weight", "_qkvz.weight", "_ba.weight")) and "kv_b" not in name:
            rows = torch.cat([matrix for matrix in unpacked if matrix.shape[1] == weight.shape[1]])
            tensors[name] = rows[torch.cdist(weight.float(), rows).argmin(dim=1)]
            assert (tensors[name] - weight).norm() < 0.25 * weight.norm()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def chosen_experts(decoder, ids):
    """Return the experts [T, top_k] that a decoder with one MoE layer gives each token."""
    route = decoder.backend.route
    routings = []

    def keep(*arguments):
        routings.append(route(*arguments))
        return routings[-1]

    with patch.object(decoder.backend, "route", keep):
        run_steps(decoder, [ids])
    (routing,) = routings
    return routing.experts.long()


def impose_experts(experts, router, _, output):
    """A hook that gives transformers' router these experts, which may differ from its own only by a near tie."""
    logits, _, own_experts = output
    scores = logits.sigmoid()
    biased = scores + router.e_score_correction_bias
    assert (biased.gather(1, own_experts).sum(1) - biased.gather(1, experts).sum(1)).max() < 0.02
    weights = scores.gather(1, experts)
    return logits, router.routed_scaling_factor * weights / weights.sum(1, keepdim=True), experts


@pytest.mark.parametrize("kind", CONFIGS)
@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_what_the_digests_stand_for_is_near_transformers(tmp_path, kind, quantization):
    """Both have the same rounded weights and the same experts, so only activations and the cache round differently."""
    write_model(kind, tmp_path)
    completions = answers(tmp_path, quantization, threads=1)
    backend = shared_backend("cpu", "auto", quantization=quantization)
    decoder = load_decoder(tmp_path, backend, kv_cache_dtype="int8" if quantization else "auto")
    round_as(decoder, tmp_path)
    for answer in completions:
        ids = [*answer.request.prompt, *(token.id for token in answer.tokens)]
        actual = torch.tensor([token.logprob for token in (*answer.prompt_scores, *answer.tokens)])
        with ExitStack() as hooks:
            if kind == "experts":
                router = load_oracle(tmp_path).model.layers[-1].mlp.gate
                hooks.enter_context(router.register_forward_hook(partial(impose_experts, chosen_experts(decoder, ids))))
            expected = oracle_logprobs(tmp_path, ids)[range(len(ids) - 1), ids[1:]][-len(actual) :]
        assert (actual - expected).abs().mean() < (0.06 if quantization else 0.01)


def test_check_fails_on_other_bits(monkeypatch):
    monkeypatch.setitem(DIGESTS, "experts, bfloat16", "0" * 16)
    status, output = run("check", "--backend", "cpu", "--shape", "odd")
    assert (status, output.count("the release's bits"), output.count("OTHER BITS")) == (1, 3, 1)


def test_portable_functions_agree_with_the_systems():
    angles = np.random.default_rng(0).uniform(-1, 1, 10_000) * np.logspace(-3, 8, 10_000)
    np.testing.assert_allclose(portable_math.cos_and_sin(angles), (np.cos(angles), np.sin(angles)), rtol=0, atol=1e-14)
    assert (portable_math.power(16, -0.25), portable_math.log(math.e)) == (0.5, 1)
