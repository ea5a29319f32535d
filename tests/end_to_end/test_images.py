"""Images through every protocol, the command line and the diagnostics, and what is refused."""

import json
import re
import textwrap

import anthropic
import openai
import pytest
import torch
import transformers
from playwright.sync_api import expect

from tests.end_to_end.pages import View, chromium, new_page
from tests.end_to_end.repository import ROOT
from tests.end_to_end.servers import refusal, serving
from tests.model.image_files import data_url, in_base64, png_claiming, saved
from tests.model.vision.checkpoints import FAMILIES, IMAGE_TOKEN_ID, oracle_image_logprobs, oracle_processor, picture
from tests.service.command_line import run

KIND = "qwen3_vl"
PICTURE = picture(40, 24)
FILE = saved(PICTURE)
NUM_IMAGE_TOKENS = 15
QUESTION = "What is this?"
PROMPT = f"<|im_start|>user\n{FAMILIES[KIND].marker}{QUESTION}<|im_end|>\n<|im_start|>assistant\n"
GREEDY = {"model": "tiny", "temperature": 0}


def url_part(url):
    return {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}


def block(data):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": in_base64(data)}}


def asking(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": QUESTION}]}]


MESSAGES = asking(url_part(data_url(FILE)))


@pytest.fixture(scope="module")
def folder(vision_checkpoint):
    return vision_checkpoint(KIND)


@pytest.fixture(scope="module")
def server(folder, tmp_path_factory):
    flags = "--dtype", "float32", "--served-model-name", "tiny", "--max-model-len", 512
    with serving(folder, tmp_path_factory.mktemp("images") / "log", *flags) as client:
        yield client


@pytest.fixture(scope="module")
def expected(server):
    return server.answer(messages=MESSAGES, max_tokens=8, logprobs=True)


def test_generate_and_score_give_transformers_logprobs(server, folder, expected):
    ids, logprobs = oracle_image_logprobs(folder, KIND, PROMPT, [PICTURE])
    assert expected["prompt_token_ids"] == ids
    assert expected["logprobs"][0] == pytest.approx(float(logprobs[-1].max()), abs=1e-3)
    (score,) = server.answer("/score", messages=MESSAGES, candidates=[expected["token_ids"]])["scores"]
    assert score["token_logprobs"] == expected["logprobs"]


def test_the_sdks_send_one_picture_in_three_protocols(server, expected):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        chat = client.chat.completions.create(messages=MESSAGES, max_tokens=8, n=2, **GREEDY)
        parts = [{"type": "input_image", "image_url": data_url(FILE)}, {"type": "input_text", "text": QUESTION}]
        response = client.responses.create(input=[{"role": "user", "content": parts}], max_output_tokens=8, **GREEDY)
        extra = {"return_token_ids": True}
        later = client.responses.create(
            previous_response_id=response.id, input="And?", max_output_tokens=1, extra_body=extra, **GREEDY
        )
    with anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0) as client:
        message = client.messages.create(
            model="tiny", messages=asking(block(FILE)), max_tokens=8, extra_body={"temperature": 0}
        )
        count = client.messages.count_tokens(model="tiny", messages=asking(block(FILE)))
    texts = [*(choice.message.content for choice in chat.choices), response.output_text, message.content[0].text]
    assert texts == [expected["text"]] * 4
    prompt = expected["prompt_token_ids"]
    assert later.prompt_token_ids[: len(prompt)] == prompt
    assert later.usage.input_tokens_details.cached_tokens >= len(prompt) // 16 * 16
    assert count.input_tokens == len(prompt)
    assert server.answer("/tokenize", messages=MESSAGES)["tokens"] == prompt


def test_the_examples_in_the_docs(server, folder, tmp_path, monkeypatch):
    over_http, in_python = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "images.md").read_text(), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    PICTURE.save("photo.jpg")
    exec(over_http.replace("http://localhost:8000", server.url), served := {})
    exec(in_python.replace("HuggingFaceTB/SmolVLM-256M-Instruct", str(folder)), local := {})
    assert served["answer"].usage.prompt_tokens == len(local["request"].prompt) > NUM_IMAGE_TOKENS


def test_base64_may_be_broken_into_lines(server, expected):
    url = "data:image/png;base64," + textwrap.fill(in_base64(FILE), 76)
    assert server.answer(messages=asking(url_part(url)), max_tokens=8)["text"] == expected["text"]


def results_with(data):
    """Return, for each protocol's route, a body in which a tool has returned this file."""
    url = data_url(data)
    user = {"role": "user", "content": "Look"}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [block(data)]}
    output = {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_image", "image_url": url}]}
    return {
        "/v1/chat/completions": {"messages": [user, {"role": "tool", "content": [url_part(url)]}], "max_tokens": 1},
        "/v1/messages": {"messages": [user, {"role": "user", "content": [result]}], "max_tokens": 1},
        "/v1/responses": {"input": [user, output], "max_output_tokens": 1},
    }


def test_a_tools_picture_is_seen_and_one_that_cannot_be_is_a_note(server):
    for route, body in results_with(FILE).items():
        ids = server.answer(route, **body, return_token_ids=True)["prompt_token_ids"]
        assert ids.count(IMAGE_TOKEN_ID) == NUM_IMAGE_TOKENS
    for damaged in (FILE[:20], FILE[:200]):  # in its header, and in its pixels
        for route, body in results_with(damaged).items():
            ids = server.answer(route, **body, return_token_ids=True)["prompt_token_ids"]
            text = server.answer("/detokenize", tokens=ids)["prompt"]
            assert "[The tool returned an image, which you cannot see. It is damaged" in text


@pytest.mark.parametrize(
    ("part", "words"),
    [
        (url_part("https://example.invalid/cat.png"), "Image 2 cannot be used. It is not a data URL"),
        (url_part("file:///cat.png"), "opens no path"),
        (url_part("/cat.png"), "opens no path"),
        ({"type": "image", "source": {"type": "url", "url": "https://example.invalid/cat.png"}}, "fetches no URL"),
        ({"type": "input_image", "file_id": "file-1"}, "stores no files"),
        (url_part("data:image/svg+xml,<svg/>"), "not in base64"),
        (url_part("data:image/png;base64,!é"), "not valid base64"),
        (url_part(data_url(b"no image")), "none of the formats JPEG, PNG"),
        (url_part(data_url(FILE[:200])), "Image 2 cannot be used. It is damaged"),
        (url_part(data_url(png_claiming(40_000, 25_000))), "50,331,648 pixels"),
        (url_part(data_url(png_claiming(1000, 1))), "a size that the model cannot take"),
        ({"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}, "reads only text and images"),
        ({"type": "video_url", "video_url": {"url": "data:,"}}, "reads only text and images"),
    ],
)
def test_what_cannot_be_seen_is_refused_with_its_cause(server, part, words):
    body = {"messages": asking(url_part(data_url(FILE)), part), "stream": True}
    assert words in refusal(server.post("/v1/chat/completions", json=body))["message"]


def test_too_many_images_are_refused_before_any_is_decoded(server):
    undecodable = url_part(data_url(png_claiming(40, 40)))
    for count, words in ((101, "the limit is 100"), (30, "at least 750 tokens")):
        error = refusal(server.post("/generate", json={"messages": asking(*[undecodable] * count)}))
        assert (error["code"], words in error["message"]) == ("context_length_exceeded", True)
    assert server.metric("request_memory_bytes") < 1000


def test_decoding_and_patches_are_charged_to_the_request(start, folder, monkeypatch):
    monkeypatch.setattr("latentserve.service.api.http.jobs.MAX_REQUEST_MEMORY", 2**20)
    client = start(folder).running()
    for size, status in ((340, 200), (370, 400), (340, 200)):  # 8 bytes for each pixel, for as long as it is decoded
        flat = [saved(picture(1, 1, seed).resize((size, size))) for seed in range(3)]
        body = {"messages": asking(*(url_part(data_url(file)) for file in flat)), "max_tokens": 1}
        response = client.post("/generate", json=body)
        assert (response.status_code, "smaller images" in response.text) == (status, status == 400)


def test_the_terminal_and_a_batch_give_the_servers_answer(folder, expected, tmp_path):
    path = tmp_path / "a picture.png"
    path.write_bytes(FILE)
    model = "--model", folder, "--dtype", "float32", "--threads", 1
    status, output = run("generate", QUESTION, "--image", path, "--max-tokens", 8, *model)
    assert (status, expected["text"] in output) == (0, True)
    status, output = run("chat", "--max-tokens", 8, *model, input=f"/image {path}\n{QUESTION}\nAnd?\n")
    assert (status, expected["text"] in output) == (0, True)
    status, output = run("generate", QUESTION, "--image", tmp_path / "absent.png", *model)
    assert (status, "Cannot read the image" in output) == (1, True)

    # The batch begins without the tower, which refuses the picture.
    bodies = [{"prompt": "Hi", "max_tokens": 1}, {"messages": MESSAGES, "max_tokens": 8}]
    lines = [json.dumps({"custom_id": index, "url": "/generate", "body": body}) for index, body in enumerate(bodies)]
    (tmp_path / "in").write_text("\n".join(lines))
    batch = "run-batch", "-i", tmp_path / "in", "-o", tmp_path / "out", *model
    assert "2 lines, 1 of them with an error" in run(*batch, "--language-model-only")[1]
    assert "1 lines, 0 of them with an error" in run(*batch)[1]
    assert json.loads((tmp_path / "out").read_text().splitlines()[1])["response"]["body"]["text"] == expected["text"]


def test_a_dry_run_counts_the_tower(folder):
    assert "Vision tower" in run("serve", folder, "--dry-run")[1]
    assert "Vision tower" not in run("serve", folder, "--dry-run", "--language-model-only")[1]
    assert "Give one of them" in run("serve", folder, "--language-model-only", "--mmproj", "tower.gguf")[1]


def test_an_answers_attention_in_the_picture_is_transformers(server, folder, expected):
    answer = expected["token_ids"][:3]
    report = server.answer("/diagnostics/image-attention", messages=MESSAGES, token_ids=answer, layer=2)
    inputs = oracle_processor(folder, KIND)(text=[PROMPT], images=[[PICTURE]], return_tensors="pt")
    for name, more in (("input_ids", answer[:2]), ("attention_mask", [1, 1]), ("mm_token_type_ids", [0, 0])):
        inputs[name] = torch.cat([inputs[name], torch.tensor([more])], dim=1)
    oracle = transformers.AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager")
    with torch.no_grad():
        weights = oracle(**inputs, output_attentions=True).attentions[2][0].mean(dim=0)
    (image,) = report["images"]
    in_picture = weights[-3:, inputs["input_ids"][0] == IMAGE_TOKEN_ID]
    torch.testing.assert_close(torch.tensor(image["weights"]), in_picture, atol=1e-5, rtol=0)
    assert image["boxes"][6] == pytest.approx([1 / 5, 1 / 3, 2 / 5, 2 / 3], abs=1e-5)
    example = server.get("/openapi.json").json()["components"]["schemas"]["ImageAttentionBody"]["examples"][0]
    assert len(server.answer("/diagnostics/image-attention", **example)["labels"]) == 2
    assert server.answer("/diagnostics/trace", messages=MESSAGES)["first_non_finite"] is None
    text_only = {"prompt": "Hi", "token_ids": answer, "layer": 0}
    assert "has no image" in refusal(server.post("/diagnostics/image-attention", json=text_only))["message"]


def test_the_page_lights_the_picture_for_each_token(server):
    with chromium() as browser, new_page(browser, server.url) as page:
        page.goto(f"{server.url}/diagnostics")
        view = View(page, "Image")
        view.run("Show")
        expect(view.alert).to_have_text("Picture has no file.")
        file = {"name": "a.png", "mimeType": "image/png", "buffer": FILE}
        view.section.get_by_role("button", name="Picture").set_input_files(file)
        view.run("Show", Question=QUESTION, Most_tokens="3")
        canvas = view.result.get_by_role("img")
        first = canvas.evaluate("canvas => canvas.toDataURL()")
        view.result.get_by_role("button").nth(2).press("Enter")
        expect(view.result.get_by_role("status")).to_have_text(re.compile(r"Token 2 .* gives 0\.\d+ of its weight"))
        assert canvas.evaluate("canvas => canvas.toDataURL()") != first
