"""How text is split before byte-level BPE. A GGUF file holds only the name of its way."""

from typing import NamedTuple


class Splitting(NamedTuple):
    patterns: tuple[str, ...]  # applied in turn
    whole_words: bool = False  # a piece that is a token is not built from merges
    composed: bool = False  # text is first put in Unicode's form C


ENDING, LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
SPACES, SIGNS = r"\s*[\r\n]+|\s+(?!\S)|\s+", r" ?[^\s\p{L}\p{N}]+"
DIGIT, DIGITS = r"\p{N}", r"\p{N}{1,3}"
HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u30ff]+"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(number: str) -> str:
    return rf"{ENDING}|{LEAD}\p{{L}}+|{number}|{SIGNS}[\r\n]*|{SPACES}"


def _cased_words(number: str, ending: str = f"{ENDING}?", but: str = "", trailing: str = "/") -> str:
    upper, lower = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{but}]", rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{but}]"
    words = f"{LEAD}{upper}*{lower}+{ending}|{LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{number}|{SIGNS}[\r\n{trailing}]*|{SPACES}"


MARKED_WORDS = rf"{ENDING}|{LEAD}[\p{{L}}\p{{M}}]+|{DIGIT}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{SPACES}"
DEEPSEEKS_WORDS = (
    rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|{SPACES}"
)
# DeepSeek lists the letters that have a case, less a few blocks.
CASED = r"[\p{Lu}\p{Ll}\p{Lt}&&[^\u10c7-\u10ff\u2d00-\u2d2f\ua790-\uab6f\x{10570}-\x{105bc}\x{16e40}-\x{1df2a}]]"
CJK_RUNS, FULL_SIGNS = (
    "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
    "\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002",
)
YOUTUS_SIGNS = "[\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c\u3001-\u303f\ufe30-\ufe4f]+"
YOUTUS_RUNS = f"[\uac00-\ud7a3\u3131-\u318e]+|{YOUTUS_SIGNS}|[\u3105-\u312f]+|{HAN_AND_KANA}"

_NAMED = {
    ("gpt-2", "phi-2"): Splitting((GPT2,)),
    ("olmo", "mpt"): Splitting((GPT2,), composed=True),
    ("smollm", "starcoder", "refact"): Splitting((DIGIT, GPT2)),
    ("llama-bpe", "llama3", "llama-v3", "smaug-bpe", "falcon3", "lfm2", "glm4", "glm5"): Splitting(
        (_words(DIGITS),), True
    ),
    ("dbrx", "chatglm-bpe"): Splitting((_words(DIGITS),)),
    ("qwen2", "deepseek-r1-qwen"): Splitting((_words(DIGIT),), composed=True),
    ("qwen35",): Splitting((MARKED_WORDS,), composed=True),
    ("tekken", "pixtral"): Splitting((_cased_words(DIGIT, ending=""),), True),
    ("gpt-4o", "llama4"): Splitting((_cased_words(DIGITS),), True),
    ("kimi-k2",): Splitting((r"\p{Han}+|" + _cased_words(DIGITS, but=r"&&[^\p{Han}]", trailing=""),), True),
    ("youtu",): Splitting((YOUTUS_RUNS, _cased_words(DIGIT)), True),
    ("deepseek-v3",): Splitting((DIGITS, HAN_AND_KANA, DEEPSEEKS_WORDS)),
    ("deepseek-llm",): Splitting((r"[\r\n]", rf"\s?{CASED}+", rf"\s?[!-/:-~{FULL_SIGNS}]+", r"\s+$", CJK_RUNS, DIGIT)),
    ("deepseek-coder",): Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", CJK_RUNS, DIGIT)),
}
SPLITTINGS = {name: splitting for names, splitting in _NAMED.items() for name in names}
