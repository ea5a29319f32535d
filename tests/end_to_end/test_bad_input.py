"""Bad requests get an error that names the field at fault, and the server goes on."""

import json

import httpx
import pytest
import schemathesis
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode

from tests.end_to_end.servers import GREETING, refusal
from tests.model.encoders import MEAN, write_encoder

IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
DEAD_END = {"type": "array", "minItems": 1, "items": {"$ref": "#/$defs/a"}, "$defs": {"a": {"$ref": "#/$defs/a"}}}
TOOLS = [{"type": "function", "function": {"name": "f"}}]


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"prompt": "a\ud800b"}, "prompt", "surrogate"),
        ({"prompt": ""}, "prompt", "empty"),
        ({"prompt": []}, "prompt", "empty"),
        ({"prompt": [5, 1.5]}, "prompt[1]", "integer"),
        ({"prompt": [5, -1]}, "prompt", "-1"),
        ({"prompt": [320]}, "prompt", "0 to 319"),
        ({"prompt": None}, "prompt", "exactly one"),
        ({"messages": GREETING}, "prompt", "exactly one"),
        ({"prompt": None, "messages": IMAGE}, "messages", "no vision tower"),
        ({"prompt": None, "messages": [{"content": "Hi"}]}, "messages[0].role", "required"),
        ({"prompt": None, "messages": [{"role": "user", "contnet": "Hi"}]}, "messages[0]", "needs content"),
        ({"mask": {"type": "bidirectional", "spans": [[0, 1]] * 65}}, "mask.spans", "65 entries"),
        ({"stop_token_ids": [1] * 1025}, "stop_token_ids", "1024"),
        ({"prompt_logprobs": "1"}, "prompt_logprobs", "boolean"),
        ({"prompt_logprobs": 129}, "prompt_logprobs", "0 to 128"),
        ({"logprob_token_ids": [320]}, "logprob_token_ids", "0 to 319"),
        ({"top_k": 0.01}, "top_k", "integer"),
        ({"temperature": float("nan")}, "temperature", "finite"),
        ({"max_tokens": -1}, "max_tokens", "0"),
        ({"max_token": 5}, "max_token", "unknown"),
        ({"stop": ["a"] * 65}, "stop", "64"),
        ({"stop": [""]}, "stop[0]", "1 character"),
        ({"stop": ["a" * 1025]}, "stop[0]", "1024"),
        ({"stop_token_ids": [999]}, "stop_token_ids", "999"),
        ({"logit_bias": {"-3": 1}}, "logit_bias", "-3"),
        ({"mask": {"type": "prefix"}}, "mask", "bidirectional"),
        ({"mask": {"type": "bidirectional", "spans": [[0, 2], [1, 4]]}}, "mask.spans[1]", "3 tokens"),
        ({"mask": {"type": "window", "size": "big"}}, "mask.size", "integer"),
        ({"mask": {"type": "rows", "start": [0], "end": [1]}}, "mask.start", "3 tokens"),
        ({"mask": {"type": "dense", "visible": [[1, 0, 0], [1, 1], [1, 1, 1]]}}, "mask.visible[1]", "2 entries"),
        ({"mask": {"type": "dense", "visible": [[[1, 0, 0]] * 3, [[1, 1, 0]] * 3]}}, "mask", "2 heads"),
        ({"mask": {"type": "dense", "visible": [[1]] * 1025}}, "mask.visible", "1024"),
        ({"mask": []}, "mask", "at least 1"),
        ({"mask": [{"type": "causal"}] * 9}, "mask", "at most 8"),
        ({"mask": [{"type": "causal"}, {"type": "prefix"}]}, "mask[1]", "bidirectional"),
        ({"mask": [{"type": "causal"}, {"type": "documents", "starts": [3]}]}, "mask[1].starts[0]", "at most 2"),
        ({"mask": [{"type": "window", "size": 1, "sinks": 4}, {"type": "window", "size": 2}]}, "mask", "4 sinks"),
        ({"positions": [0, 1]}, "positions", "2 entries"),
        ({"positions": [0, 1, 1024]}, "positions[2]", "0 to 1023"),
        ({"positions": [0, 1, [1, 2, 3]]}, "positions[2]", "mrope_section"),
    ],
)
def test_generate_names_the_field(server, fields, param, words):
    error = refusal(server.post("/generate", content=json.dumps({"prompt": [5, 6, 7]} | fields)))
    assert error["param"] == param
    assert words in error["message"]


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        ("/v1/completions", {"prompt": "a", "n": 129}, "n"),
        ("/v1/completions", {"prompt": ["a"] * 1025}, "prompt"),
        ("/v1/completions", {"prompt": ["a"] * 600, "n": 2}, "n"),
        ("/v1/completions", {"prompt": [[5], [999]]}, "prompt[1]"),
        ("/v1/completions", {"prompt": ["a", ""]}, "prompt[1]"),
        ("/v1/completions", {"prompt": [[5] * 1000] * 3, "n": 128, "echo": True, "logprobs": 1}, "prompt"),
        (
            "/v1/completions",
            {"prompt": "a", **schema_format({"type": "integer", "minimum": 2**53 + 1})},
            "response_format",
        ),
        ("/v1/completions", {"prompt": "a", **schema_format({"$ref": "#"})}, "response_format"),
        ("/v1/completions", {"prompt": "a", "max_tokens": 9, **schema_format(DEAD_END)}, "response_format"),
        ("/v1/completions", {"prompt": "a", **schema_format(None)}, "response_format.json_schema.schema"),
        ("/tokenize", {"messages": GREETING, "chat_template": "x"}, "chat_template"),
        ("/v1/completions", {"prompt": "a", "suffix": "b"}, "suffix"),
        ("/v1/completions", {"prompt": "a", "best_of": 3}, "best_of"),
        ("/v1/chat/completions", {"messages": GREETING, "audio": {"voice": "x"}}, "audio"),
        ("/v1/chat/completions", {"messages": GREETING, "tool_choice": "required"}, "tool_choice"),
        ("/v1/chat/completions", {"messages": GREETING, "tools": TOOLS * 2}, "tools"),
        ("/v1/chat/completions", {"messages": GREETING, "documents": [{"text": "a"}]}, "documents"),
        ("/v1/chat/completions", {"messages": GREETING, "repeat_penalty": 1.2}, "repeat_penalty"),
        ("/v1/completions", {"prompt": "a", "structured_outputs": {"regex": "("}}, "structured_outputs"),
        ("/generate", {"prompt": "a", "structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs"),
        ("/v1/responses", {"input": "a", "conversation": "conv_1"}, "conversation"),
        ("/v1/responses", {"input": "a", "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ("/v1/responses", {"input": "a", "tool_choice": TOOLS[0]}, "tool_choice.name"),
        ("/v1/responses", {"input": "a", "tools": TOOLS}, "tools[0].name"),
        ("/v1/responses", {"input": "a", "tools": [{"type": "fuction", "name": "a"}]}, "tools[0]"),
        ("/v1/responses", {"input": "Z" * 1025}, "input"),
        (
            "/v1/chat/completions",
            {"messages": GREETING, "tools": [TOOLS[0] | {"function": {}}]},
            "tools[0].function.name",
        ),
        ("/score", {"prompt": "a", "candidates": ["b", ""]}, "candidates[1]"),
        ("/score", {"prompt": "a", "candidates": [[999]]}, "candidates[0]"),
        ("/v1/chat/completions", {"messages": GREETING, **schema_format({"type": "nothing"})}, "response_format"),
        ("/v1/chat/completions", {"messages": GREETING, **schema_format({"const": "x" * 70_000})}, "response_format"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
        ("/tokenize", {"prompt": "a" * (2**20 + 1)}, "prompt"),
        ("/tokenize", {"prompt": "😀" * (2**18 + 1)}, "prompt"),
        ("/tokenize", {"prompt": "a"} | {f"k{i}": 0 for i in range(256)}, None),
        ("/v1/completions", {"prompt": "a", "logit_bias": dict.fromkeys(range(8193), 0)}, "logit_bias"),
    ],
)
def test_other_routes_name_the_field(server, route, body, param):
    assert refusal(server.post(route, json=body))["param"] == param


@pytest.mark.parametrize("prompt", [[5] * 1025, "Z" * 1025, "word " * 3_000_000], ids=["ids", "text", "huge"])
def test_a_prompt_past_the_context(server, prompt):
    assert refusal(server.post("/generate", json={"prompt": prompt}))["code"] == "context_length_exceeded"


@pytest.mark.parametrize(("start", "param"), [(b"[", "prompt"), (b"[[5, 6], [", "prompt[1]")])
def test_token_ids_are_counted_before_they_are_parsed(server, start, param):
    never_closed = b'{"prompt": ' + start + b"5," * 200_000
    error = refusal(server.post("/v1/completions", content=never_closed))
    assert (error["code"], error["param"]) == ("context_length_exceeded", param)


def test_only_the_requests_own_prompt_is_counted(server):
    assert server.answer("/v1/completions", metadata={"prompt": [5] * 200_000}, prompt=[5], max_tokens=1)["choices"]


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b'{"prompt": "a",}', 400, "not JSON"),
        (b"", 400, "JSON object"),
        (b"[1]", 400, "JSON object"),
        (b'{"prompt": "\xe9"}', 400, "utf-8"),
        (b"[" * 100_000, 400, "nesting"),
        (b"[" + b"[]," * 300_000 + b"[]]", 400, "arrays"),
        (b"[" + b"1," * 5_000_000 + b"1]", 400, "values"),
        (b" " * (16 * 2**20 + 1), 413, "16 MiB"),
        ((b" " * 2**20,) * 17, 413, "16 MiB"),
    ],
    ids=range(9),
)
def test_a_body_that_cannot_be_read(server, body, status, words):
    assert words in refusal(server.post("/generate", content=body), status)["message"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_body_as_curl_or_windows_sends_it(server, encoding):
    prompt = 'é \\" ' + "[{" * 100
    body = json.dumps({"prompt": prompt, "max_tokens": 3}, ensure_ascii=False, indent=1).replace("\n", "\r\n")
    response = server.post("/generate", content=body.encode(encoding), headers={"Content-Type": "text/plain"})
    assert response.json()["token_ids"] == server.answer(prompt=prompt, max_tokens=3)["token_ids"]


def test_unknown_routes_and_models(server):
    refusal(server.get("/nothing"), 404)
    refusal(server.get("/generate"), 405)
    assert refusal(server.post("/generate", json={"prompt": "a", "model": "other"}), 404)["code"] == "model_not_found"


def test_the_key_guards_all_but_probes_and_pages(server):
    with httpx.Client(base_url=server.url, headers={"Authorization": b"Bearer \xe9"}, trust_env=False) as stranger:
        for path in ("/health", "/ready", "/metrics", "/docs", "/openapi.json", "/diagnostics"):
            assert stranger.get(path).status_code == 200
        for path in ("/v1/models", "/tokenizer_info", "/diagnostics/kernels"):
            refusal(stranger.get(path), 401)
        refusal(stranger.post("/generate", json={"prompt": "a"}), 401)


def test_every_example_in_the_schema_works(start, tmp_path_factory):
    embedding, rerank = (
        str(write_encoder(tmp_path_factory.mktemp("bert"), "bert", pooling)) for pooling in (MEAN, None)
    )
    server = start(engine={"embedding_model": embedding, "rerank_model": rerank}).running()
    document = server.get("/openapi.json").json()
    # The first is slow, and test_diagnostics runs it. The others need other models, in test_images and test_infill.
    elsewhere = ("/diagnostics/compile", "/diagnostics/image-attention", "/infill")
    for path, methods in document["paths"].items():
        if "post" in methods and path not in elsewhere:
            name = methods["post"]["requestBody"]["content"]["application/json"]["schema"]["$ref"].split("/")[-1]
            server.answer(path, **document["components"]["schemas"][name]["examples"][0])


@pytest.mark.parametrize(
    "route",
    [
        "/generate",
        "/score",
        "/v1/completions",
        "/v1/chat/completions",
        "/v1/responses",
        "/v1/messages",
        "/tokenize",
        "/detokenize",
    ],
)
def test_the_schema_leads_to_no_server_error(server, route):
    operation = schemathesis.openapi.from_dict(server.get("/openapi.json").json())[route]["POST"]
    ceiling = {"/generate": "max_tokens", "/v1/messages": "max_tokens", "/v1/responses": "max_output_tokens"}.get(
        route, "max_completion_tokens"
    )

    statuses = (200, 400, 404) if route == "/v1/responses" else (200, 400)  # it may refer to a stored response

    @settings(max_examples=30, phases=[Phase.generate])
    @given(st.one_of(operation.as_strategy(mode) for mode in GenerationMode))
    def fuzz(case):
        body = (
            case.body | {"model": None} | ({} if route == "/score" else {ceiling: 2})
            if isinstance(case.body, dict)
            else None
        )
        assert server.post(route, content=json.dumps(body, default=repr)).status_code in statuses

    fuzz()
