"""Vocabularies in tiktoken's form, where a token's rank stands for its merges: Kimi's and Mistral's files."""

import base64
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from latentserve.model.chat.pretokenizers import PRE_TOKENIZERS
from latentserve.model.config import Config, read_text
from latentserve.model.errors import ModelError

TEKKEN_FILE = "tekken.json"
TIKTOKEN_FILE = "tiktoken.model"
MAX_TOKEN_LENGTH = 1024  # a longer token gets no merges
MAX_SPECIAL_TOKENS = 1 << 16

# Byte-level BPE writes a printable byte as itself, and the others as the characters from U+0100 on.
PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
BYTE_OF = {chr(byte): byte for byte in PRINTABLE} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(PRINTABLE)))
}
CHARACTER_OF = {byte: character for character, byte in BYTE_OF.items()}

KIMI_CLASS = "TikTokenTokenizer"  # the pre-tokenizer's regex is in this class's code, and not in the file
KIMI_RESERVED = 256  # ids after the ranks, for special tokens
TEKKEN_CONFIG = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "add_bos_token": True}
# The first special tokens, which a tekken.json of version 7 or earlier may leave out.
TEKKEN_FIRST_SPECIALS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)


def read_tiktoken(path: Path, named: Mapping[int, str]) -> Tokenizer:
    """Read Kimi's tokenizer. `named` holds tokenizer_config.json's added tokens, which the caller must add."""
    try:
        lines = [line.split() for line in read_text(path).splitlines() if line]
        ranks = {_from_base64(token): int(rank) for token, rank in lines}
    except ValueError as error:
        raise ModelError(f"{path} is not a tiktoken vocabulary: {error}.") from error
    if sorted(ranks.values()) != list(range(len(ranks))):
        raise ModelError(f"{path} is not a tiktoken vocabulary: its ranks do not count up from 0.")
    reserved = range(len(ranks), len(ranks) + KIMI_RESERVED)
    specials = {named.get(token_id, f"<|reserved_token_{token_id}|>"): token_id for token_id in reserved}
    tokenizer = _tokenizer(path, ranks, specials, PRE_TOKENIZERS["kimi-k2"].patterns)
    tokenizer.add_special_tokens([token for token, token_id in specials.items() if token_id not in named])
    return tokenizer


def read_tekken(path: Path) -> Tokenizer:
    """Read Mistral's tokenizer. The special tokens take the first ids, and the ranks are cut to the vocabulary."""
    file = Config.read(path)
    config = file.section("config")
    size = config.integer("default_vocab_size")
    num_special = config.integer("default_num_special_tokens")  # also the id of the first ranked token
    if num_special > MAX_SPECIAL_TOKENS:
        raise config.error("default_num_special_tokens", f"the limit is {MAX_SPECIAL_TOKENS}")
    if not isinstance(pattern := config.get("pattern"), str):
        raise config.error("pattern", "must be the regular expression that splits text")
    try:
        ranks = {
            _from_base64(entry["token_bytes"]): num_special + entry["rank"]
            for entry in file.get("vocab")[: size - num_special]
        }
        named = {entry["rank"]: entry["token_str"] for entry in file.get("special_tokens", [])}
    except (TypeError, KeyError, ValueError) as error:
        raise ModelError(f"{path} is not a Tekken vocabulary: {error!r}.") from error
    if not named:
        config.expect("version", "v3", "v7")
        named = dict(enumerate(TEKKEN_FIRST_SPECIALS))
    specials = {named.get(token_id, f"<SPECIAL_{token_id}>"): token_id for token_id in range(num_special)}
    tokenizer = _tokenizer(path, ranks, specials, [pattern])
    tokenizer.add_special_tokens(list(specials))
    return tokenizer


def merges_of(best_first: Iterable[str], vocabulary: Mapping[str, int]) -> list[tuple[str, str]]:
    """Return the BPE merges for these tokens, in their order: every way to cut one into two known tokens."""
    return [
        (token[:cut], token[cut:])
        for token in best_first
        if len(token) <= MAX_TOKEN_LENGTH
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]


def byte_level(bpe: models.BPE, patterns: Sequence[str]) -> Tokenizer:
    """Build a tokenizer that splits text by each pattern in turn, and merges the bytes of each piece."""
    tokenizer = Tokenizer(bpe)
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _tokenizer(path: Path, ranks: dict[str, int], specials: dict[str, int], patterns: Sequence[str]) -> Tokenizer:
    if not ranks.keys() >= BYTE_OF.keys():
        raise ModelError(f"{path} lacks a token for some of the 256 bytes. Download or copy it again.")
    merges = merges_of(sorted(ranks, key=ranks.__getitem__), ranks)
    try:
        return byte_level(models.BPE(ranks | specials, merges, ignore_merges=True), patterns)
    except Exception as error:  # the library raises nothing narrower
        raise ModelError(f"{path} is not a valid tokenizer: {error}.") from error


def _from_base64(encoded: str) -> str:
    """Turn a token's bytes from base64 to the characters of byte-level BPE."""
    return base64.b64decode(encoded, validate=True).decode("latin-1").translate(CHARACTER_OF)
