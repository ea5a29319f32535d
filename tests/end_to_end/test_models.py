"""A grouped model with a Llama 2 style tokenizer, under the flags that choose a model's parts. And the two promises."""

import json
import shutil

import pytest
import torch
from transformers import AutoModel, AutoTokenizer

from latentserve.kernels.reference.backend import ReferenceBackend
from tests.end_to_end.repository import RELEASED
from tests.end_to_end.servers import serving
from tests.model.checkpoints import edit_json, oracle_logprobs, write_checkpoint, write_sentencepiece
from tests.model.steps import assert_near
from tests.service.requests import tokens

CHAT = [{"role": "user", "content": "the"}]
THE = 265  # "▁the"
SAYS_THE = {"logit_bias": {THE: 100}, "max_tokens": 3}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    home = tmp_path_factory.mktemp("qwen")
    folder = write_checkpoint(home / "model", "qwen3")
    tokenizer = write_sentencepiece(home)
    edit_json(folder / "generation_config.json", do_sample=True, temperature=0.7, top_k=5)
    (home / "mine.jinja").write_text("{{ bos_token }}[{{ messages[0].content }}]", encoding="utf-8-sig")
    flags = "--tokenizer", tokenizer, "--chat-template", home / "mine.jinja", "--generation-config", "auto"
    with serving(f"--model={folder}", home / "log", *flags, "--dtype", "float32") as client:
        client.folder = folder
        client.tokenizer = AutoTokenizer.from_pretrained(tokenizer)
        yield client


def test_a_chat_goes_through_the_given_template_and_its_answer_is_a_text_of_its_own(qwen):
    answer = qwen.answer(messages=CHAT, **SAYS_THE)
    assert qwen.tokenizer.decode(answer["prompt_token_ids"]) == "<s> [the]"
    assert answer["text"] == qwen.tokenizer.decode(answer["token_ids"]) == "the the the"
    (choice,) = qwen.answer("/v1/chat/completions", messages=CHAT, logprobs=True, **SAYS_THE)["choices"]
    assert choice["message"]["content"] == "the the the"
    assert [bytes(entry["bytes"]) for entry in choice["logprobs"]["content"]] == [b"the", b" the", b" the"]
    assert qwen.answer(messages=CHAT, stop=" the", **SAYS_THE)["text"] == "the"


@pytest.mark.parametrize(
    ("prompt", "text", "offsets"), [("the", "the the the the", [0, 0, 3, 7, 11]), ("", "the the the", [0, 0, 3, 7])]
)
def test_a_completion_goes_on_from_its_prompt_even_a_lone_bos(qwen, prompt, text, offsets):
    (choice,) = qwen.answer("/v1/completions", prompt=prompt, echo=True, logprobs=0, **SAYS_THE)["choices"]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == (text, offsets)
    assert "".join(choice["logprobs"]["tokens"]) == f"<s>{text}"


def test_the_checkpoints_sampling_settings_are_defaults(qwen):
    def tokens(**fields):
        return qwen.answer(prompt="the", seed=1, max_tokens=20, ignore_eos=True, **fields)["token_ids"]

    assert tokens() == tokens(temperature=0.7, top_k=5)
    assert tokens() not in (tokens(temperature=0), tokens(top_k=0))


def test_the_diagnostics_show_grouped_attention(qwen):
    ids = [5, 80, 200, 7, 9]
    report = qwen.answer("/diagnostics/attention", prompt=ids, layer=1, heads=[0, 4])
    oracle = AutoModel.from_pretrained(qwen.folder, attn_implementation="eager")
    expected = oracle(torch.tensor([ids]), output_attentions=True).attentions[1][0, [0, 4]]
    assert (report["shape"], report["groups"]) == ([6, 10, 0, 10, 10], 2)
    assert_near(torch.tensor(report["weights"]), expected.detach())
    traced = qwen.answer("/diagnostics/trace", prompt=ids)["results"]
    assert [entry["layer"] for entry in traced if entry["kernel"] == "attend_grouped"] == [0, 1]
    assert max(entry["max_abs_error"] for entry in traced) < 1e-4
    assert qwen.answer("/diagnostics/check", kernels=["attend_grouped"])["passed"]


def test_a_checkpoint_that_the_first_release_converted_gives_its_logprobs(start):
    then = json.loads((RELEASED / "format-1.json").read_text())
    now = start(RELEASED / "format-1").running()
    answer = now.answer(prompt=then["prompt"], prompt_logprobs=True, max_tokens=6, ignore_eos=True)
    assert now.get("/ready").json()["backend"] == "cpu"
    assert now.answer("/diagnostics/check", shape="odd")["passed"]
    assert answer["prompt_logprobs"][1:] == pytest.approx(then["prompt_logprobs"], abs=1e-5)
    assert answer["token_ids"] == then["token_ids"]


class Mine(ReferenceBackend):
    name = "mine"


def test_a_backend_of_ones_own_serves_a_grouped_model(checkpoint, start):
    ids = [5, 80, 200, 7, 9]
    server = start(checkpoint("qwen3"), engine={"attention_backend": f"{__name__}:Mine"}).running()
    scores = server.answer(prompt=ids, prompt_logprobs=True, max_tokens=2)["prompt_logprobs"]
    assert_near(torch.tensor(scores[1:]), oracle_logprobs(checkpoint("qwen3"), ids)[range(4), ids[1:]])
    assert server.get("/ready").json()["backend"] == "mine"
    assert server.answer("/diagnostics/check", shape="odd")["passed"]


def test_yarn_added_as_qwen_documents_it_serves_the_longer_context(tmp_path, start):
    folder = write_checkpoint(tmp_path, "qwen3", max_position_embeddings=32)
    ids = tokens(128)
    edit_json(
        folder / "config.json", rope_scaling={"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
    )
    server = start(folder, engine={"max_model_len": 128}).running()
    scores = server.answer(prompt=ids, prompt_logprobs=True, max_tokens=0)["prompt_logprobs"]
    assert_near(torch.tensor(scores[1:]), oracle_logprobs(folder, ids)[range(127), ids[1:]])


def test_a_bos_that_only_the_tokenizers_config_asks_for_comes_once(checkpoint, tmp_path, start):
    folder = shutil.copytree(checkpoint("dense"), tmp_path / "model")
    template = "{{ bos_token }}{{ messages[0].content }}"
    edit_json(folder / "tokenizer_config.json", add_bos_token=True, bos_token="<|im_start|>", chat_template=template)
    server = start(folder).running()
    for body in ({"prompt": "the"}, {"prompt": "<|im_start|>the"}, {"messages": CHAT}):
        first, *rest = server.answer(**body, max_tokens=0)["prompt_token_ids"]
        assert first == 1 and 1 not in rest
