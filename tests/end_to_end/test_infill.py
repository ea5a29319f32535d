"""Filling in the middle, through `suffix` and /infill. A grammar makes the random model write given lines."""

import json
import shutil
from contextlib import ExitStack

import pytest

from latentserve.model.chat.fim import FimFormat, SourceFile
from latentserve.model.chat.tokenizer import Tokenizer
from latentserve.service.api.native.infill import InfillBody, LineLimits
from tests.end_to_end.held import Held
from tests.end_to_end.servers import refusal
from tests.model.templates import FIM_MARKS, write_fim_tokenizer

CONTEXT = 256
PREFIX, SUFFIX, MIDDLE, REPOSITORY, FILE = range(300, 305)
CODE = {"input_prefix": "def f():\n", "prompt": "  x", "input_suffix": "\nf()\n"}
LINES = "a\n  b\n\n   c\n d\n  e"
LLAMA_VIM = {
    **CODE,
    "id_slot": 0,
    "model": "",
    "input_extra": [{"text": "g = 1\n", "time": [1, 2], "filename": "g.py"}],
    "n_predict": 128,
    "stop": [],
    "n_indent": 2,
    "top_k": 40,
    "top_p": 0.9,
    "stream": False,
    "cache_prompt": True,
    "samplers": ["top_k", "top_p", "infill"],
    "t_max_prompt_ms": 500,
    "t_max_predict_ms": 600_000,
    "response_fields": ["content", "timings/prompt_n", "timings/predicted_per_second", "truncated", "tokens_cached"],
}


@pytest.fixture(scope="module")
def held(checkpoint, tmp_path_factory):
    folder = shutil.copytree(checkpoint("dense"), tmp_path_factory.mktemp("infill") / "model")
    with ExitStack() as stack:
        held = Held(stack, write_fim_tokenizer(folder), engine={"max_model_len": CONTEXT})
        held.running()
        yield held


@pytest.fixture
def coder(held):
    return held.client


@pytest.fixture
def prompts(held, monkeypatch):
    """The text of each prompt that the engine is asked about."""
    texts = []
    monkeypatch.setattr(
        held.engine, "check", lambda request: texts.append(held.engine.tokenizer.decode(request.prompt, False))
    )
    return texts


def test_suffix_gives_the_answer_to_the_models_own_prompt(coder):
    body = {"max_tokens": 8, "temperature": 0.01, "seed": 0, "stop": list(FIM_MARKS), "return_token_ids": True}
    (spelled,) = coder.answer("/v1/completions", prompt="{}a{}b{}".format(*FIM_MARKS), **body)["choices"]
    (filled,) = coder.answer("/v1/completions", prompt="a", suffix="b", **body)["choices"]
    chunks = coder.events("/v1/completions", prompt="a", suffix="b", **body)
    assert filled == spelled and filled["prompt_token_ids"][::2] == [PREFIX, SUFFIX, MIDDLE]
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == filled["text"]
    assert coder.answer("/infill", input_prefix="a", input_suffix="b", n_predict=8)["tokens"] == filled["token_ids"]


def test_code_that_spells_a_control_token_stays_text_and_a_written_one_ends_the_answer(coder):
    body = {"prompt": FIM_MARKS[1], "suffix": "<|im_end|>", "logit_bias": {FILE: 100}, "return_token_ids": True}
    (choice,) = coder.answer("/v1/completions", **body)["choices"]
    assert [id for id in choice["prompt_token_ids"] if not 2 < id < PREFIX] == [PREFIX, SUFFIX, MIDDLE]
    assert (choice["text"], choice["token_ids"], choice["finish_reason"]) == ("", [FILE], "stop")
    assert coder.answer("/infill", **CODE, logit_bias={FILE: 100})["stop_type"] == "eos"


def test_with_the_suffix_first_the_model_writes_the_prefixs_last_space(held, coder, prompts, monkeypatch):
    monkeypatch.setattr(held.engine.chat_format.fim, "suffix_first", True)
    bias = {coder.answer("/tokenize", prompt=" the")["tokens"][0]: 100}
    answer = coder.answer("/v1/completions", prompt=["a ", "a"], suffix="b", logit_bias=bias, max_tokens=2, logprobs=0)
    choices = [(choice["text"], choice["logprobs"]["text_offset"]) for choice in answer["choices"]]
    assert choices == [("the the", [0, 3]), (" the the", [0, 4])]
    infilled = coder.answer("/infill", input_prefix="a", prompt=" ", input_suffix="b", logit_bias=bias, n_predict=2)
    assert infilled["content"] == "the the" and set(prompts) == {"<|fim_prefix|><|fim_suffix|>b<|fim_middle|>a"}


@pytest.mark.parametrize(
    ("marks", "expected"),
    [
        ("<fim_prefix> <fim_suffix> <fim_middle> <file_sep>", "{3}f\nx{3}current\n{0}{1}b{2}a"),
        (
            "<\uff5cfim\u2581begin\uff5c> <\uff5cfim\u2581hole\uff5c> <\uff5cfim\u2581end\uff5c>",
            "\n# f\nx\n# current\n{0}a{1}b{2}",
        ),
    ],
    ids=["starcoder2", "deepseek"],
)
def test_other_families_prompts(tmp_path, marks, expected):
    tokenizer = Tokenizer.load(write_fim_tokenizer(tmp_path, marks.split()))
    fim = FimFormat.find(tokenizer)
    prompt = fim.prompt(fim.encode("a"), fim.encode("b"), [fim.encode_file(SourceFile("f", "x"))])
    assert tokenizer.decode(prompt) == expected.format(*marks.split())


def test_llama_vims_requests(coder, prompts):
    extra = [{"text": "g = 1\n" * 10, "filename": "g.py"}]
    empty = dict.fromkeys(CODE, "") | {"n_predict": 0, "samplers": [], "t_max_predict_ms": 1, "response_fields": [""]}
    assert coder.answer("/infill", **empty, input_extra=extra) == {}  # it only fills the prefix cache
    body = LLAMA_VIM | {"input_extra": extra, "structured_outputs": {"choice": [LINES]}}
    response = coder.post("/infill", json=body)
    assert list(response.json()) == body["response_fields"] and response.json()["tokens_cached"] >= 64
    assert response.text.startswith(r'{"content":"a\n  b\n\n   c\n",')  # the plugin allows no space after the colon
    assert prompts[-1] == (
        f"<|repo_name|>project\n<|file_sep|>g.py\n{extra[0]['text']}<|file_sep|>current\n"
        "<|fim_prefix|>def f():\n  x<|fim_suffix|>\nf()\n<|fim_middle|>"
    )


def test_a_stream_ends_with_its_line_once_the_time_is_up(coder):
    body = CODE | {"structured_outputs": {"choice": [LINES]}, "t_max_predict_ms": 1e-6, "stream": True}
    events = coder.post("/infill", json=body).text.split("\n\n")[:-1]
    *chunks, last = (json.loads(event.removeprefix("data: ")) for event in events)
    assert "".join(chunk["content"] for chunk in chunks) == "a\n" and not any(chunk["stop"] for chunk in chunks)
    assert (last["stop"], last["stop_type"], last["tokens_predicted"]) == (True, "limit", 2)


@pytest.mark.parametrize("size", [1, 2, 3, 100])
@pytest.mark.parametrize(("text", "kept"), [(LINES, "a\n  b\n\n   c\n"), ("a\r\n\r\n\t\tb\n ", "a\r\n\r\n\t\tb\n ")])
def test_the_limit_on_indentation_does_not_depend_on_the_tokens(size, text, kept):
    limits = LineLimits(2)
    pieces = []
    for start in range(0, len(text), size):
        if not limits.reached:
            pieces.append(limits.read(text[start : start + size], out_of_time=False, last=start + size >= len(text)))
    assert "".join(pieces) == kept


def test_only_the_listed_samplers_apply():
    def sampling(*samplers):
        return InfillBody(**CODE, temperature=0.5, top_k=40, min_p=0.1, samplers=list(samplers)).sampling({})

    assert (sampling("top_k").temperature, sampling("top_k").top_k, sampling("top_k").min_p) == (1, 40, 0)
    assert sampling("temperature").temperature == 0.5 and sampling("temperature", "infill").is_greedy


def test_what_is_farthest_from_the_cursor_makes_room(coder, prompts):
    chunks = [{"text": digit * 100, "filename": "f"} for digit in "123"]
    assert coder.answer("/infill", **CODE, input_extra=chunks, n_predict=1)["truncated"]
    assert "1" not in prompts[-1] and "2" * 100 + "<|file_sep|>f\n" + "3" * 100 in prompts[-1]
    answer = coder.answer("/infill", input_prefix="1" * 999 + "2", input_suffix="3" + "4" * 999, n_predict=13)
    assert prompts[-1] == f"<|fim_prefix|>{'1' * 179}2<|fim_suffix|>3{'4' * 59}<|fim_middle|>" and answer["truncated"]


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        ("/v1/completions", {"prompt": "a", "suffix": "1" * 999}, "suffix"),
        ("/v1/completions", {"prompt": "1" * 200, "suffix": "1" * 200}, "prompt"),
        ("/v1/completions", {"prompt": "a", "suffix": "b", "echo": True}, "echo"),
        ("/infill", {"input_prefix": "a"}, "input_suffix"),
        ("/infill", CODE | {"input_suffix": "1" * 2**20}, "input_prefix"),
        ("/infill", CODE | {"mirostat": 2}, "mirostat"),
    ],
)
def test_bad_input(coder, route, body, param):
    assert refusal(coder.post(route, json=body))["param"] == param


def test_the_example_in_the_schema_works(coder):
    assert coder.answer("/infill", **InfillBody.model_json_schema()["examples"][0])["stop"]


def test_a_model_without_the_tokens_says_so(hermes):
    assert "filling in the middle" in refusal(hermes.post("/infill", json=CODE))["message"]
