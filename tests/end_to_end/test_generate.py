"""POST /generate, whose logprobs are held to transformers' under every mask."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers

from tests.end_to_end.servers import serving
from tests.model.checkpoints import oracle_logprobs
from tests.model.float64 import float64_logprobs
from tests.service.requests import tokens

LENGTH = 70
NEW = 4
QUERY = np.arange(LENGTH)[:, None]
KEY = np.arange(LENGTH)
CAUSAL = KEY <= QUERY
HOLES = (np.random.default_rng(0).random((3, LENGTH, LENGTH)) < 0.5) | (KEY == QUERY)
ENDS = np.where(KEY % 3, LENGTH, np.minimum(KEY + 5, LENGTH))
MASKS = {
    "causal": ({"type": "causal"}, CAUSAL),
    "bidirectional": ({"type": "bidirectional", "spans": [[5, 50]]}, CAUSAL | ((QUERY >= 5) & (KEY < 50))),
    "documents": ({"type": "documents", "starts": [0, 30]}, CAUSAL & ((QUERY < 30) == (KEY < 30))),
    "rows": ({"type": "rows", "start": KEY.tolist(), "end": ENDS.tolist()}, CAUSAL & (QUERY < ENDS)),
    "dense": ({"type": "dense", "visible": HOLES[0].tolist()}, HOLES[0]),
    "by head": ({"type": "dense", "visible": HOLES.astype(int).tolist()}, HOLES),
}


def scored(server, prompt, max_tokens=NEW, **fields):
    return server.answer(
        prompt=prompt, max_tokens=max_tokens, ignore_eos=True, logprobs=True, prompt_logprobs=True, **fields
    )


def check(answer, oracle):
    ids = answer["prompt_token_ids"] + answer["token_ids"]
    expected = oracle(ids)[range(len(ids) - 1), ids[1:]].tolist()
    assert answer["prompt_logprobs"][0] is None
    assert answer["prompt_logprobs"][1:] + answer["logprobs"] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("backend", ["reference", "cpu", "triton"])
def test_each_backend_gives_transformers_logprobs_in_mixed_batches(checkpoint, tmp_path, backend):
    folder = checkpoint("low_rank")
    flags = ["--dtype", "float32", "--max-num-batched-tokens", 12]
    with (
        serving(folder, tmp_path / "log", "--attention-backend", backend, *flags) as server,
        ThreadPoolExecutor() as pool,
    ):
        for answer in pool.map(lambda length: scored(server, tokens(length, length), 3), [3, 25]):
            check(answer, lambda ids: oracle_logprobs(folder, ids))
        assert server.get("/ready").json()["backend"] == backend


@pytest.mark.parametrize("name", MASKS)
def test_each_mask_gives_transformers_logprobs(server, checkpoint, name):
    mask, visible = MASKS[name]
    whole = np.tril(np.ones((3, LENGTH + NEW, LENGTH + NEW), bool))
    whole[:, :LENGTH, :LENGTH] = visible
    whole[:, LENGTH:, :LENGTH] = visible[..., -1:, :]
    check(scored(server, tokens(LENGTH), mask=mask), lambda ids: oracle_logprobs(checkpoint("dense"), ids, whole))


def test_a_window_keeps_sliding(server, checkpoint):
    query = np.arange(LENGTH + NEW)[:, None]
    key = np.arange(LENGTH + NEW)
    visible = (key <= query) & ((query - key < 6) | (key < 2))
    answer = scored(server, tokens(LENGTH), mask={"type": "window", "size": 6, "sinks": 2})
    check(answer, lambda ids: oracle_logprobs(checkpoint("dense"), ids, visible))


def test_generated_tokens_go_on_from_the_largest_position(server, checkpoint):
    answer = scored(server, tokens(5), positions=[4, 90, 7, [8, 8, 8], 3])
    check(
        answer, lambda ids: oracle_logprobs(checkpoint("dense"), ids, CAUSAL[:9, :9], [4, 90, 7, 8, 3, 91, 92, 93, 94])
    )


def test_positions_with_three_axes(checkpoint, tmp_path):
    positions = [[0, 0, 0], [1, 1, 5], [1, 9, 2], [3, 3, 3]]
    later = torch.tensor(positions + [[p] * 3 for p in range(10, 14)])[:, [0, 0, 0, 1, 1, 2]]
    with serving(checkpoint("mrope"), tmp_path / "log", "--dtype", "float32", "--cache-write", "spliced") as server:
        answer = scored(server, tokens(4), positions=positions)
    check(answer, lambda ids: float64_logprobs(checkpoint("mrope"), ids, torch.ones(8, 8).tril().bool(), later))


def test_answers_scored_in_one_pass_match_separate_requests(server):
    mask = {"type": "rows", "start": list(range(8)), "end": [8, 8, 5, 5, 5, 8, 8, 8]}
    packed = scored(server, [10, 11, 12, 20, 21, 12, 30, 31], 0, mask=mask, positions=[0, 1, 2, 3, 4, 2, 3, 4])
    separate = [scored(server, [10, 11, 12, *answer], 0)["prompt_logprobs"][3:] for answer in ([20, 21], [30, 31])]
    assert packed["prompt_logprobs"][3:5] == pytest.approx(separate[0], abs=1e-5)
    assert packed["prompt_logprobs"][6:8] == pytest.approx(separate[1], abs=1e-5)


def test_a_stream_adds_up_to_the_plain_answer(server):
    body = {"prompt": "The", "max_tokens": 300, "ignore_eos": True, "temperature": 3, "seed": 1, "top_logprobs": 2}
    whole = server.answer(**body)
    events = server.events(**body)
    assert "".join(event["text"] for event in events) == whole["text"]
    for name in ("token_ids", "logprobs", "top_logprobs"):
        assert [entry for event in events for entry in event[name]] == whole[name]
    assert (events[-1]["usage"], events[-1]["finish_reason"]) == (whole["usage"], "length")
    assert whole["usage"] == {
        "prompt_tokens": len(whole["prompt_token_ids"]),
        "completion_tokens": 300,
        "cached_tokens": 0,
    }


def test_a_stop_string_is_never_sent(server):
    letters = dict.fromkeys(server.answer("/tokenize", prompt="X Y Z")["tokens"], 100)
    body = {"prompt": "The", "max_tokens": 60, "temperature": 2, "seed": 2, "logit_bias": letters}
    text = server.answer(**body)["text"]
    events = server.events(**body, stop=text[20:25])
    assert "".join(event["text"] for event in events) == text[: text.index(text[20:25])]
    assert events[-1]["finish_reason"] == "stop"


def test_chat_ids_equal_transformers_in_every_spelling(server, checkpoint):
    plain = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    parts = [{"role": "developer", "content": [{"type": "text", "text": "Be brief."}], "name": None}, plain[1]]
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint("dense"))
    expected = tokenizer.apply_chat_template(plain, add_generation_prompt=True)["input_ids"]
    nulls = dict.fromkeys(["prompt", "temperature", "stop", "mask", "logit_bias", "stream", "model"])
    for body in ({"messages": plain}, {"messages": parts, **nulls}):
        assert server.answer(**body, max_tokens=0)["prompt_token_ids"] == expected


@pytest.mark.parametrize("nearly_greedy", [{"temperature": 1e-8}, {"temperature": 1, "top_p": 1e-8}], ids=str)
def test_tiny_settings_give_the_greedy_answer(server, nearly_greedy):
    assert scored(server, [5], 20, **nearly_greedy)["token_ids"] == scored(server, [5], 20)["token_ids"]


def test_logprobs_are_the_models_own_whatever_steers_the_choice(server, checkpoint):
    answer = scored(server, [5], temperature=0.5, top_p=0.5, logit_bias={"7": 100}, repetition_penalty=1.2)
    assert answer["token_ids"] == [7] * NEW
    check(answer, lambda ids: oracle_logprobs(checkpoint("dense"), ids))


def test_guessed_tokens_are_marked_and_counted(server):
    before = [server.metric(f"spec_decode_num_{name}_tokens_total") for name in ("draft", "accepted")]
    events = server.events(prompt=[9] * 20, max_tokens=40, logit_bias={9: 100})
    run, right = (server.metric(f"spec_decode_num_{name}_tokens_total") for name in ("draft", "accepted"))
    assert run - before[0] == right - before[1] == sum(event["guessed"] for event in events) > 0


def test_metrics_count_and_the_log_has_no_text(server):
    names = ["prompt_tokens_total", "generation_tokens_total", "request_success_total"]
    names += [f"{name}_seconds_count" for name in ("time_to_first_token", "inter_token_latency", "e2e_request_latency")]
    before = [server.metric(name) for name in names]
    answer = server.answer(prompt="ZQZQ", max_tokens=5, ignore_eos=True)
    assert [server.metric(name) - value for name, value in zip(names, before, strict=True)] == [4, 5, 1, 1, 4, 1]
    server.get("/ZQZQ%0Aforged")
    log = server.log.read_text()
    assert (
        f"id={answer['id'].removeprefix('gen-')} route=/generate status=200 prompt_tokens=4 completion_tokens=5" in log
    )
    assert "ZQZQ" not in log + server.get("/metrics").text
