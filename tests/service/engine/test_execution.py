"""A step's input batch, its traffic with the device, its CUDA graphs, and the memory that is kept for it."""

import functools
import pickle
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from latentserve.kernels.batch import Batch, Chunk
from latentserve.model.errors import ModelError
from latentserve.model.families.registry import read_model_spec
from latentserve.model.spec import MlpSpec
from latentserve.service.bench.host_step import Stub, decoding_engine
from latentserve.service.engine import machine
from latentserve.service.engine.engine import Engine
from latentserve.service.engine.execution.buckets import decode_buckets, prompt_buckets
from latentserve.service.engine.memory_plan import plan_memory
from latentserve.service.engine.options import EngineOptions
from latentserve.service.engine.request import Request, Sampling, Token
from latentserve.service.engine.sequence import hashed_draw
from tests.model.checkpoints import load_oracle, oracle_logprobs, write_checkpoint
from tests.model.steps import load_decoder
from tests.service.requests import MASKS, alone, output_ids, request, run, together, tokens


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    """A checkpoint that is small enough for Triton's interpreter."""
    return write_checkpoint(tmp_path_factory.mktemp("one_layer"), "dense", num_hidden_layers=1, sliding_window=12)


def engine_on(backend, folder, **options):
    return Engine(load_decoder(folder, backend), None, EngineOptions(**{"kv_cache_tokens": 1024} | options))


def chunk_of(sequence, num_tokens):
    start = sequence.num_computed_tokens
    end = start + num_tokens
    kv = sequence.kv
    positions = sequence.positions(start, end)
    return Chunk(num_tokens, end, kv.pages, sequence.request.mask, positions, kv.num_shared_tokens, kv.window_pages)


def assert_same_batch(actual, expected):
    assert (actual.q_lens, actual.kv_lens) == (expected.q_lens, expected.kv_lens)
    assert (actual.bias is None) == (expected.bias is None)
    assert torch.equal(actual.key_slots(), expected.key_slots())
    for tensor, expected_tensor in zip(actual.tensors(), expected.tensors(), strict=True):
        is_page_table = tensor is actual.page_table or tensor is actual.window_table  # whose unused entries may differ
        assert is_page_table or torch.equal(tensor, expected_tensor)


def test_a_step_is_laid_out_as_batch_build_would(backend, checkpoint):
    engine = engine_on(backend, checkpoint("window"), max_num_batched_tokens=40, max_num_seqs=3, kv_cache_tokens=160)
    for index, mask in enumerate([*MASKS, "causal", "causal"]):
        engine.add(request(30 + index, mask=mask, positions=np.arange(30 + index)[::-1] if index == 2 else None))
    for _ in range(40):
        scheduled = engine.scheduler.schedule() | engine.scheduler.layerwise_prefills
        if not scheduled:
            break
        sent = pickle.dumps(engine.planner.plan(scheduled))
        assert b"Sequence" not in sent
        assert b"Request" not in sent
        batch = engine.executor.runner.input_batch.prepare(pickle.loads(sent)).batch.part(0, len(scheduled))
        chunks = [chunk_of(sequence, count) for sequence, count in scheduled.items()]
        assert_same_batch(batch, replace(Batch.build(backend, chunks, 16, [8, None]), moves=None))

        sampling = [sequence for sequence, count in scheduled.items() if count == sequence.num_uncomputed_tokens]
        engine.scheduler.update(scheduled, {sequence: [Token(5, 0)] for sequence in sampling})
        for sequence in scheduled:
            if len(sequence.token_ids) > sequence.num_prompt_tokens + 3:
                engine.remove(sequence.request)
    assert not engine.busy
    assert engine.scheduler.stats.prefix_cache_hits


def test_a_decode_step_uploads_only_its_changes_and_waits_once():
    traffic = Counter()

    class OnMetaDevice(Stub):
        device = torch.device("meta")

        def synchronize(self):
            traffic["waits"] += 1

    class CountTransfers(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            given = [value for value in torch.utils._pytree.tree_leaves(args) if torch.is_tensor(value)]
            target = (kwargs or {}).get("device") or next((tensor.device for tensor in given), None)
            if any(tensor.is_meta for tensor in given) and target.type == "cpu":
                traffic["waits"] += 1
                return torch.zeros(given[0].shape, dtype=given[0].dtype)
            for tensor in given:
                if tensor.is_cpu and target.type == "meta":
                    traffic.update(uploads=1, bytes=tensor.nbytes)
            return operation(*args, **kwargs or {})

    by_depth = []
    with CountTransfers():
        for depth in (64, 4096):
            engine = decoding_engine(OnMetaDevice(), 128, depth)
            traffic.clear()
            assert len(engine.step()) == 128
            by_depth.append(dict(traffic))
    assert by_depth[0] == by_depth[1]
    assert (traffic["uploads"], traffic["waits"]) == (1, 1)
    assert traffic["bytes"] < 40_000


def test_a_row_of_the_input_batch_keeps_nothing_of_its_last_sequence(new_engine):
    sampling = Sampling(repetition_penalty=3, logit_bias={5: 50}, top_k=2, temperature=1, seed=1)
    first = request(30, mask="rows", sampling=sampling)
    later = [request(9, 1, sampling=Sampling(logit_bias={6: 1}, frequency_penalty=1)), request(12, 2)]
    expected = [alone(new_engine(), [asked])[0] for asked in later]
    assert alone(new_engine(max_num_seqs=1), [first, *later])[1:] == expected


def test_penalties_follow_the_answer_as_it_grows(new_engine, checkpoint):
    prompt = tokens(6)
    sampling = Sampling(repetition_penalty=1.5, frequency_penalty=0.5, logit_bias={7: 3})
    (answer,) = run(new_engine(dtype="float32"), [Request(prompt, 12, sampling, ignore_eos=True)])
    ids = output_ids(answer)
    logits = load_oracle(checkpoint("dense"))(torch.tensor([prompt + ids])).logits[0, 5:-1].detach()
    logits[:, 7] += 3
    for index, row in enumerate(logits):
        seen = list({*prompt, *ids[:index]})
        row[seen] = torch.where(row[seen] > 0, row[seen] / 1.5, row[seen] * 1.5)
        row -= 0.5 * torch.tensor(ids[:index], dtype=torch.int64).bincount(minlength=320)
    assert ids == logits.argmax(dim=1).tolist()
    assert 7 in ids


def test_draws_are_uniform_and_differ_by_seed_choice_and_index():
    draws = [hashed_draw(seed, choice, index) / 2**53 for seed, choice, index in np.ndindex(20, 10, 20)]
    assert len(set(draws)) == 4000
    assert all(350 < count < 450 for count in np.histogram(draws, 10, (0, 1))[0])


def test_other_weights_need_only_new_forward_passes(tuned, one_layer):
    engine = engine_on(tuned, one_layer)
    requests = [request(2, max_tokens=2)]
    before = alone(engine, requests)
    other = load_decoder(one_layer, tuned, dummy=True)
    runner = engine.executor.runner
    runner.passes = replace(runner.passes, decoder=other)
    assert before != alone(engine, requests) == alone(Engine(other, None, engine.options), requests)


def test_triton_gives_the_same_bits_alone_together_cached_and_preempted(one_layer, ordered_triton, monkeypatch):
    samplings = [Sampling(), Sampling(1.0, seed=5, repetition_penalty=1.3), Sampling(0.8, seed=6, min_p=0.1)]
    masks = ["causal", "window", "documents", "dense", "bidirectional"]
    requests = [request(13 + i, i % 2, mask, 5, sampling=samplings[i % 3]) for i, mask in enumerate(masks)]
    requests[0] = replace(requests[0], return_hidden_states=True, return_logits=True, logprob_token_ids=[9])
    with monkeypatch.context() as patch:
        patch.setattr(ordered_triton, "graphs", False)
        expected = alone(engine_on(ordered_triton, one_layer, enable_prefix_caching=False), requests)
    roomy = engine_on(ordered_triton, one_layer)
    cramped = engine_on(ordered_triton, one_layer, kv_cache_tokens=48)
    for engine in (roomy, roomy, cramped):
        assert together(engine, requests) == expected
    assert roomy.scheduler.stats.prefix_cache_hits
    assert cramped.scheduler.stats.preemptions


@pytest.mark.parametrize("kind", ["v32", "qwen3_moe"])
def test_a_triton_graph_serves_later_batches_of_other_lengths(tmp_path, ordered_triton, kind):
    folder = write_checkpoint(tmp_path, kind, num_hidden_layers=1, first_k_dense_replace=0, mlp_only_layers=[])
    engine = engine_on(ordered_triton, folder)
    for seed, lengths in enumerate([(4, 1, 2), (1, 3, 1), (2, 2, 3)]):
        requests = [Request(tokens(length, seed + length), 0, prompt_logprobs=0) for length in lengths]
        for asked, scored in zip(requests, run(engine, requests), strict=True):
            expected = oracle_logprobs(folder, asked.prompt)[range(len(asked.prompt) - 1), asked.prompt[1:]]
            assert scored.prompt_logprobs[1:] == pytest.approx(expected.tolist(), abs=1e-3)
    assert len(ordered_triton.recordings.by_object[engine.executor.runner.passes]) == 1


@pytest.mark.parametrize("kind", ["v32", "lfm2"])
def test_a_triton_graph_serves_steps_with_prompt_chunks(tmp_path, ordered_triton, monkeypatch, kind):
    layers = {"num_hidden_layers": 1, "first_k_dense_replace": 1} if kind == "v32" else {}
    folder = write_checkpoint(tmp_path, kind, **layers)
    waves = [[request(3, max_tokens=1), request(3, 1, max_tokens=1)], [request(5, 2, max_tokens=2)]]
    with monkeypatch.context() as patch:
        patch.setattr(ordered_triton, "graphs", False)
        expected = [together(engine_on(ordered_triton, folder, max_num_seqs=2), requests) for requests in waves]

    engine = engine_on(ordered_triton, folder, max_num_seqs=2)
    steps = []
    step = ordered_triton.step
    monkeypatch.setattr(ordered_triton, "step", lambda *arguments: steps.append(arguments[2]) or step(*arguments))
    assert [together(engine, requests) for requests in waves] == expected
    assert [batch.q_lens for batch in steps] == [(3, 3, 2), (5, 3, 0), (1,)]  # the prompts are padded to 8 tokens
    assert len(ordered_triton.recordings.by_object[engine.executor.runner.passes]) == 2


@pytest.mark.parametrize("fault", [None, "differs from the plain step's", "capturing one failed"])
def test_triton_warm_up_turns_graphs_off_if_they_are_wrong(one_layer, ordered_triton, monkeypatch, caplog, fault):
    capture = ordered_triton.launch.capture

    def capture_with_fault(forward):
        if fault == "capturing one failed":
            raise RuntimeError("operation not permitted")
        graph = capture(forward)
        return graph._replace(replay=functools.cache(graph.replay)) if fault else graph  # right only the first time

    engine = engine_on(ordered_triton, one_layer, max_model_len=8)
    monkeypatch.setattr(ordered_triton.launch, "capture", capture_with_fault)
    monkeypatch.setattr(ordered_triton, "interpreted", False)
    monkeypatch.setattr(ordered_triton, "graphs", True)
    engine.warm_up()
    assert ordered_triton.graphs == (fault is None)
    assert [fault in record.message for record in caplog.records] == ([True] if fault else [])
    assert not engine.busy
    assert run(engine, [request(3, max_tokens=1)])[0].finish_reason == "length"


def test_buckets_are_few():
    buckets = decode_buckets(max_tokens=200, max_pages=131_072 // 16)
    assert sorted({bucket.tokens for bucket in buckets}) == [1, 2, 4, 8, 16, 32, 64, 128, 192, 256]
    assert sorted({bucket.pages for bucket in buckets}) == [64, 256, 1024, 4096, 8192]
    assert len(buckets) == 50
    for_prompts = prompt_buckets(max_tokens=1000, max_sequences=200, max_pages=8192)
    assert [bucket.tokens for bucket in for_prompts] == [768, 512, 256, 128, 64, 32, 16, 8, 4, 2, 1]
    assert [bucket.sequences for bucket in for_prompts[2:4]] == [201, 128]
    assert for_prompts[0].padding(tokens=700, sequences=200) == [68]
    assert for_prompts[0].padding(tokens=768, sequences=198) == [0, 0, 0]


@pytest.mark.parametrize("kind", ["dense", "lfm2"])
def test_triton_captures_no_graph_after_warm_up(tmp_path, ordered_triton, monkeypatch, kind):
    capture = ordered_triton.launch.capture
    captures = []

    def count_capture(forward):
        captures.append(forward)
        return capture(forward)

    folder = write_checkpoint(tmp_path, kind, **({"num_hidden_layers": 1} if kind == "dense" else {}))
    engine = engine_on(ordered_triton, folder, max_model_len=32)
    monkeypatch.setattr(ordered_triton.launch, "capture", count_capture)
    engine.executor.capture_graphs()
    assert len(captures) == 7 + 10 + (7 if engine.decoder.spec.recurrent else 0)  # decode, prompts and replays
    engine.executor.runner.use(load_decoder(folder, ordered_triton))  # new weights
    captures.clear()
    decoding = [request(2, seed, max_tokens=2 + seed, return_hidden_states=seed == 1) for seed in range(3)]
    scoring = [Request(tokens(length), 0, prompt_logprobs=0) for length in (4, 3)]
    assert not any(completion.error for completion in run(engine, decoding) + run(engine, scoring))
    assert captures == []


def test_a_gpus_cache_leaves_room_for_the_largest_step(checkpoint, monkeypatch):
    class OnGpu(Stub):
        device = torch.device("meta")

    spec = read_model_spec(checkpoint("dense")).with_layers(feed_forward=MlpSpec(14_336))
    spec = replace(spec, hidden_size=4096, vocab_size=128_000, max_positions=8192)
    monkeypatch.setattr(machine, "free_memory", lambda _: 4 * 10**9)
    # 4,608 tokens of 34,816 floats, three sets of 64 rows of logits, 805 MB of scratch and 44 MB of inputs: 1,589 MB.
    # The graphs of prompts have 2,048 more such tokens, and results for 9,471 of 4,096 floats: 440 MB.
    assert plan_memory(spec, OnGpu(), EngineOptions()).cache_bytes == pytest.approx(0.8 * 1971e6, rel=1e-3)
    with pytest.raises(ModelError, match="second set for --enable-weight-updates"):  # the embedding is 1 GB in bf16
        plan_memory(spec, OnGpu(), EngineOptions(enable_weight_updates=True))
    monkeypatch.setattr(machine, "free_memory", lambda _: 15 * 10**8)
    with pytest.raises(ModelError, match="no memory for the cache"):
        plan_memory(spec, OnGpu(), EngineOptions())
