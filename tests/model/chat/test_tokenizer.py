"""The tokenizer and its chat templates, against transformers."""

import json

import pytest
import tokenizers
from transformers import AutoTokenizer

from latentserve.model.chat.template import ChatError
from latentserve.model.chat.tokenizer import Tokenizer
from latentserve.model.errors import ModelError
from tests.model.checkpoints import CHATML, edit_json, write_sentencepiece, write_tokenizer

TEXT = "the café\r\n\t東京 🙂  the\x00\xad end"
CHAT = [{"role": "user", "content": "Is <b> é?"}, {"role": "assistant", "content": "It is "}]
FANCY = """{{ bos_token }}
{% if tools %}{{ tools | tojson(indent=1) }}{% endif %}
{% for message in messages %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {% generation %}[{{ message.role }}{{ mood }}] {{ message.content | trim }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}[assistant]{% endif %}"""


@pytest.fixture
def byte_level(tmp_path):
    return write_tokenizer(tmp_path)


@pytest.fixture
def sentencepiece(tmp_path):
    write_sentencepiece(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(FANCY)
    return tmp_path


@pytest.fixture(params=["byte_level", "sentencepiece"])
def folder(request):
    return request.getfixturevalue(request.param)


def test_ids_equal_transformers_and_decode_to_the_text(folder):
    tokenizer = Tokenizer.load(folder)
    assert tokenizer.encode(TEXT) == AutoTokenizer.from_pretrained(folder).encode(TEXT)
    assert tokenizer.decode(tokenizer.encode(TEXT)) == TEXT


def test_token_bytes_join_to_the_text(folder):
    tokenizer = Tokenizer.load(folder)
    ids = tokenizer.encode("x " + TEXT, add_special_tokens=False)
    assert b"".join(map(tokenizer.token_bytes, ids)).lstrip() == ("x " + TEXT).encode()
    for text in ("the", " the", "  x", " 東"):
        first, *rest = ids = tokenizer.encode(text, add_special_tokens=False)
        joined = b"".join([tokenizer.token_bytes(first, starts_text=True), *map(tokenizer.token_bytes, rest)])
        assert joined.decode() == AutoTokenizer.from_pretrained(folder).decode(ids)
    assert tokenizer.token_bytes(tokenizer.encode("the the")[-1]) == b" the"
    assert tokenizer.token_bytes(tokenizer.eos_token_id) == tokenizer.eos_token.encode()
    assert tokenizer.token_bytes(tokenizer.size) == b""


@pytest.mark.parametrize(
    "options",
    [
        {"add_generation_prompt": True, "mood": "!"},
        {"add_generation_prompt": False, "tools": [{"name": "<é>", "description": "b"}]},
        {"add_generation_prompt": False, "continue_final_message": True},
    ],
)
def test_chat_text_and_ids_equal_transformers(folder, options):
    tokenizer = Tokenizer.load(folder)
    oracle = AutoTokenizer.from_pretrained(folder)
    text = tokenizer.render_chat(CHAT, **options)
    assert text == oracle.apply_chat_template(CHAT, tokenize=False, **options)
    assert tokenizer.encode(text, add_special_tokens=False) == oracle.apply_chat_template(CHAT, **options)["input_ids"]


def test_a_chat_has_one_bos(sentencepiece):
    tokenizer = Tokenizer.load(sentencepiece)
    assert tokenizer.encode(tokenizer.render_chat(CHAT), add_special_tokens=False).count(1) == 1


def test_files_with_a_byte_order_mark_and_crlf_load(byte_level):
    for path in byte_level.iterdir():
        path.write_text(json.dumps(json.loads(path.read_bytes()), indent=1), encoding="utf-8-sig", newline="\r\n")
    tokenizer = Tokenizer.load(byte_level)
    assert (tokenizer.size, tokenizer.special_ids, tokenizer.eos_token_id) == (300, {0, 1, 2}, 2)
    assert tokenizers.Tokenizer.from_str(tokenizer.to_json()).get_vocab_size() == 300


def test_named_templates_are_chosen_by_the_use_of_tools(byte_level):
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": CHATML}]
    edit_json(byte_level / "tokenizer_config.json", chat_template=named)
    tokenizer = Tokenizer.load(byte_level)
    assert (tokenizer.chat_template, tokenizer.render_chat(CHAT, tools=[{}])) == (CHATML, "tools")


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages[0].content + 1 }}", "cannot render"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% if %}", "cannot render"),
    ],
)
def test_a_missing_or_failing_template_is_a_chat_error(byte_level, template, cause):
    edit_json(byte_level / "tokenizer_config.json", chat_template=template)
    with pytest.raises(ChatError, match=cause):
        Tokenizer.load(byte_level).render_chat(CHAT)


def test_no_tokenizer_is_none_and_a_broken_one_is_refused(tmp_path):
    assert Tokenizer.load(tmp_path) is None
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(ModelError, match="not a valid tokenizer"):
        Tokenizer.load(tmp_path)


def test_a_token_listed_only_in_the_config_is_one_token(byte_level):
    flags = {"normalized": False, "lstrip": False, "rstrip": False, "single_word": False}
    listed = {"301": {"content": "<tool_call>", "special": False}, "300": {"content": "<|think|>", "special": True}}
    edit_json(
        byte_level / "tokenizer_config.json", added_tokens_decoder={id: token | flags for id, token in listed.items()}
    )
    tokenizer = Tokenizer.load(byte_level)
    text = "<tool_call> the<|think|>"
    assert tokenizer.encode(text) == AutoTokenizer.from_pretrained(byte_level).encode(text)
    assert (tokenizer.encode("<tool_call><|think|>"), tokenizer.special_ids) == ([301, 300], {0, 1, 2, 300})


def test_additional_templates_are_read_and_a_given_one_replaces_all(sentencepiece):
    (sentencepiece / "additional_chat_templates").mkdir()
    (sentencepiece / "additional_chat_templates/tool_use.jinja").write_text("tools: {{ tools | length }}")
    oracle = AutoTokenizer.from_pretrained(sentencepiece).apply_chat_template(CHAT, tools=[{}], tokenize=False)
    assert Tokenizer.load(sentencepiece).render_chat(CHAT, tools=[{}]) == oracle == "tools: 1"
    assert Tokenizer.load(sentencepiece, "mine").render_chat(CHAT, tools=[{}]) == "mine"
