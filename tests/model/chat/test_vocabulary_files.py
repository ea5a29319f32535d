"""Kimi's tiktoken.model and Mistral's tekken.json, beside tiktoken; and the BOS and EOS that a config asks for."""

import base64
import json
import random

import pytest
import tiktoken
from tiktoken._educational import bpe_train

from latentserve.model.chat.pretokenizers import PRE_TOKENIZERS
from latentserve.model.chat.tokenizer import Tokenizer
from latentserve.model.errors import ModelError
from tests.model.checkpoints import CORPUS, edit_json, write_sentencepiece, write_tokenizer

KIMI, TEKKEN = (PRE_TOKENIZERS[name].patterns[0] for name in ("kimi-k2", "tekken"))
WORDS = [*CORPUS.split(), "今天", "天气", "It's", "aaaaaaa", "12345", "é", "🙂", "\n\n", "    ", "\r\n", "/", "\x00"]
TEXTS = ["".join(random.Random(seed).choices([*WORDS, *" " * 20], k=12)) for seed in range(200)]


@pytest.fixture(scope="module")
def ranks():
    return bpe_train("".join(TEXTS[:12]), 340, TEKKEN, visualise=None)


def write_kimi(folder, ranks):
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items())
    (folder / "tiktoken.model").write_text("".join(lines))
    added = {340: ("[BOS]", True), 341: ("[EOS]", True), 345: ("<|tool_call_begin|>", False)}
    listed = {id: {"content": text, "special": special} for id, (text, special) in added.items()}
    config = {"tokenizer_class": "TikTokenTokenizer", "bos_token": "[BOS]", "eos_token": "[EOS]"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"added_tokens_decoder": listed}))
    return folder


def write_tekken(folder, ranks, version="v7", **more):
    vocabulary = [{"rank": rank, "token_bytes": base64.b64encode(token).decode()} for token, rank in ranks.items()]
    config = {"pattern": TEKKEN, "default_vocab_size": 350, "default_num_special_tokens": 30, "version": version}
    (folder / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocabulary, **more}))
    return folder


def test_kimis_file_gives_tiktokens_ids(tmp_path, ranks):
    ours = Tokenizer.load(write_kimi(tmp_path, ranks))
    theirs = tiktoken.Encoding("kimi", pat_str=KIMI, mergeable_ranks=ranks, special_tokens={})
    for text in TEXTS:
        assert ours.encode(text) == theirs.encode(text)
        assert ours.decode(theirs.encode(text)) == text
    assert ours.encode("[BOS]<|tool_call_begin|><|reserved_token_342|>") == [340, 345, 342]
    assert (ours.size, ours.eos_token_id, ours.decode([340, 345, 342])) == (596, 341, "<|tool_call_begin|>")


def test_mistrals_file_gives_tiktokens_ids_after_its_special_tokens(tmp_path, ranks):
    ours = Tokenizer.load(write_tekken(tmp_path, ranks))
    kept = dict(list(ranks.items())[:320])
    theirs = tiktoken.Encoding("tekken", pat_str=TEKKEN, mergeable_ranks=kept, special_tokens={})
    for text in TEXTS:
        assert ours.encode(text) == [1, *(30 + id for id in theirs.encode(text))]
        assert ours.decode(ours.encode(text)) == text
    assert ours.encode("<s>[INST][TOOL_CALLS]<SPECIAL_29>") == [1, 3, 9, 29]
    assert (ours.size, ours.eos_token_id) == (350, 2)


def test_a_later_tekken_file_lists_its_special_tokens(tmp_path, ranks):
    listed = [{"rank": rank, "token_str": text} for rank, text in enumerate(["<unk>", "<s>", "</s>", "[THINK]"])]
    assert Tokenizer.load(write_tekken(tmp_path, ranks, "v13", special_tokens=listed)).encode("[THINK]") == [1, 3]
    with pytest.raises(ModelError, match='version is "v13"'):
        Tokenizer.load(write_tekken(tmp_path, ranks, "v13"))


@pytest.mark.parametrize("text", ["version https://git-lfs.github.com/spec/v1", "YQ== 1", "YQ== 0"])
def test_a_bad_tiktoken_file_is_named(tmp_path, ranks, text):
    (write_kimi(tmp_path, ranks) / "tiktoken.model").write_text(text)
    with pytest.raises(ModelError, match=r"tiktoken\.model (is not|lacks)"):
        Tokenizer.load(tmp_path)


def test_another_models_tiktoken_file_is_not_split_as_kimis(tmp_path, ranks):
    edit_json(write_kimi(tmp_path, ranks) / "tokenizer_config.json", tokenizer_class="OtherTokenizer")
    assert Tokenizer.load(tmp_path) is None


def test_the_eos_that_a_config_asks_for_comes_once(tmp_path):
    folder = write_tokenizer(tmp_path)
    plain = Tokenizer.load(folder).encode("the city")
    edit_json(folder / "tokenizer_config.json", add_eos_token=True)
    assert Tokenizer.load(folder).encode("the city") == [*plain, 2]
    assert Tokenizer.load(folder).with_special_tokens(plain)[0] == [*plain, 2]
    assert Tokenizer.load(folder).encode("the city", add_special_tokens=False) == plain
    steps = [{"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": "end", "type_id": 0}}]
    ends = {"end": {"id": "end", "ids": [2], "tokens": ["<|im_end|>"]}}
    processor = {"type": "TemplateProcessing", "single": steps, "pair": steps, "special_tokens": ends}
    edit_json(folder / "tokenizer.json", post_processor=processor)
    assert Tokenizer.load(folder).encode("the city") == [*plain, 2]
    edit_json(folder / "tokenizer_config.json", add_bos_token=True, bos_token="<|im_start|>")
    assert Tokenizer.load(folder).encode("the city") == [1, *plain, 2]


def test_an_eos_joins_a_post_processors_bos(tmp_path):
    edit_json(write_sentencepiece(tmp_path) / "tokenizer_config.json", add_eos_token=True)
    assert Tokenizer.load(tmp_path).encode("the") == [1, 265, 2]
