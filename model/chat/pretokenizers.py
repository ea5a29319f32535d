"""Pre-tokenizers, which split text before byte-level BPE. A GGUF file has only its pre-tokenizer's name."""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    """The regular expressions of a tokenizer.json, and the two settings that go with them."""

    patterns: tuple[str, ...]  # applied in turn
    ignore_merges: bool = False  # a piece that is a token is not built from merges
    nfc: bool = False  # text is first put in Unicode's form C


CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
WORD_PREFIX = r"[^\r\n\p{L}\p{N}]?"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
PUNCTUATION = r" ?[^\s\p{L}\p{N}]+"
DIGIT = r"\p{N}"
DIGITS = r"\p{N}{1,3}"
HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u30ff]+"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(number: str) -> str:
    """Return GPT-4's pattern, with `number` as its pattern for digits."""
    return rf"{CONTRACTION}|{WORD_PREFIX}\p{{L}}+|{number}|{PUNCTUATION}[\r\n]*|{SPACES}"


def _cased_words(number: str, contraction: str = f"{CONTRACTION}?", excluded: str = "", trailing: str = "/") -> str:
    """Return GPT-4o's pattern, which also splits a word where its case changes."""
    upper = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{excluded}]"
    lower = rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{excluded}]"
    words = f"{WORD_PREFIX}{upper}*{lower}+{contraction}|{WORD_PREFIX}{upper}+{lower}*{contraction}"
    return rf"{words}|{number}|{PUNCTUATION}[\r\n{trailing}]*|{SPACES}"


# GPT-4's pattern, but combining marks count as letters.
QWEN35_WORDS = rf"{CONTRACTION}|{WORD_PREFIX}[\p{{L}}\p{{M}}]+|{DIGIT}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{SPACES}"
DEEPSEEK_WORDS = (
    rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|{SPACES}"
)
# DeepSeek lists the letters that have a case, less a few Unicode ranges.
CASED = r"[\p{Lu}\p{Ll}\p{Lt}&&[^\u10c7-\u10ff\u2d00-\u2d2f\ua790-\uab6f\x{10570}-\x{105bc}\x{16e40}-\x{1df2a}]]"
CJK_RUNS = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
FULL_WIDTH_PUNCTUATION = "\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002"
YOUTU_PUNCTUATION = "[\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c\u3001-\u303f\ufe30-\ufe4f]+"
YOUTU_RUNS = f"[\uac00-\ud7a3\u3131-\u318e]+|{YOUTU_PUNCTUATION}|[\u3105-\u312f]+|{HAN_AND_KANA}"

_NAMED = {  # by the values of `tokenizer.ggml.pre`
    ("gpt-2", "phi-2"): PreTokenizer((GPT2,)),
    ("olmo", "mpt"): PreTokenizer((GPT2,), nfc=True),
    ("smollm", "starcoder", "refact"): PreTokenizer((DIGIT, GPT2)),
    ("llama-bpe", "llama3", "llama-v3", "smaug-bpe", "falcon3", "lfm2", "glm4", "glm5"): PreTokenizer(
        (_words(DIGITS),), ignore_merges=True
    ),
    ("dbrx", "chatglm-bpe"): PreTokenizer((_words(DIGITS),)),
    ("qwen2", "deepseek-r1-qwen"): PreTokenizer((_words(DIGIT),), nfc=True),
    ("qwen35",): PreTokenizer((QWEN35_WORDS,), nfc=True),
    ("tekken", "pixtral"): PreTokenizer((_cased_words(DIGIT, contraction=""),), ignore_merges=True),
    ("gpt-4o", "llama4"): PreTokenizer((_cased_words(DIGITS),), ignore_merges=True),
    ("kimi-k2",): PreTokenizer(
        (r"\p{Han}+|" + _cased_words(DIGITS, excluded=r"&&[^\p{Han}]", trailing=""),), ignore_merges=True
    ),
    ("youtu",): PreTokenizer((YOUTU_RUNS, _cased_words(DIGIT)), ignore_merges=True),
    ("deepseek-v3",): PreTokenizer((DIGITS, HAN_AND_KANA, DEEPSEEK_WORDS)),
    ("deepseek-llm",): PreTokenizer(
        (r"[\r\n]", rf"\s?{CASED}+", rf"\s?[!-/:-~{FULL_WIDTH_PUNCTUATION}]+", r"\s+$", CJK_RUNS, DIGIT)
    ),
    ("deepseek-coder",): PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", CJK_RUNS, DIGIT)),
}
PRE_TOKENIZERS = {name: pre_tokenizer for names, pre_tokenizer in _NAMED.items() for name in names}
