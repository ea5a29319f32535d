"""Fill in the middle (FIM): the prompt with which a code model writes what belongs between a prefix and a suffix."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from latentserve.model.chat.quoting import Quoting
from latentserve.model.chat.tokenizer import Tokenizer

REQUIRED_ROLES = ("prefix", "suffix", "middle")
# How the families spell the token of each role: Granite and StarCoder, Qwen and CodeGemma, and DeepSeek.
SPELLINGS = {
    "prefix": ("<fim_prefix>", "<|fim_prefix|>", "<\uff5cfim\u2581begin\uff5c>"),
    "suffix": ("<fim_suffix>", "<|fim_suffix|>", "<\uff5cfim\u2581hole\uff5c>"),
    "middle": ("<fim_middle>", "<|fim_middle|>", "<\uff5cfim\u2581end\uff5c>"),
    "pad": ("<fim_pad>", "<|fim_pad|>"),
    "repository": ("<repo_name>", "<|repo_name|>"),
    "file": ("<file_sep>", "<|file_sep|>", "<|file_separator|>"),  # Granite does better without its <filename>
    "end": ("<|endoftext|>", "<|end_of_text|>"),  # of a document. A chat model may list only the end of a turn.
}
# Models with this token get the suffix first, and their answer continues the prefix (SPM order). StarCoder was trained
# in both orders. Granite 3.1 has the tokens but not the training, and writes sense only in this order.
SUFFIX_FIRST = "<fim_prefix>"
REPOSITORY_NAME = "project"  # editors send none


class SourceFile(NamedTuple):
    """A file, or a part of one, that the model is shown before the file that it completes."""

    name: str
    text: str


class FimFormat:
    """A model's FIM tokens, and the prompts made of them. Code that spells a control token stays text."""

    def __init__(self, tokenizer: Tokenizer, token_ids: Mapping[str, int]) -> None:
        """`token_ids` has a token for each of `REQUIRED_ROLES`, and perhaps for other roles of `SPELLINGS`."""
        self.tokenizer = tokenizer
        self.token_ids = token_ids
        self.stop_token_ids = frozenset(token_ids.values())  # a middle holds none of them
        self.suffix_first = tokenizer.added_tokens.get(SUFFIX_FIRST) == token_ids["prefix"]
        control_ids = tokenizer.special_ids | self.stop_token_ids
        controls = [text for text, token_id in tokenizer.added_tokens.items() if token_id in control_ids]
        self._quoting = Quoting(tokenizer, controls)

    @classmethod
    def find(cls, tokenizer: Tokenizer) -> "FimFormat | None":
        """Return the format, or None if the model has no FIM tokens. A GGUF file's own word wins over a spelling."""
        added = tokenizer.added_tokens
        spelled = {role: added[text] for role, texts in SPELLINGS.items() for text in reversed(texts) if text in added}
        token_ids = spelled | tokenizer.fim_token_ids
        return cls(tokenizer, token_ids) if token_ids.keys() >= set(REQUIRED_ROLES) else None

    def encode(self, code: str) -> list[int]:
        return self._quoting.encode(self._quoting.quoted(code))

    def withheld(self, prefix: str) -> str:
        """Return the end of a prefix that is better left for the model to write (token healing).

        A space is part of the token of the word after it, so a prompt that ends with one rules that word out.
        """
        return " " if self.suffix_first and prefix.endswith(" ") else ""

    def encode_file(self, file: SourceFile) -> list[int]:
        """Tokenize a file under its name. A model with no token that opens a file gets the name as a comment."""
        if "file" in self.token_ids:
            return [self.token_ids["file"], *self.encode(f"{file.name}\n{file.text}")]
        return self.encode(f"\n# {file.name}\n{file.text}")

    def prompt(self, prefix: list[int], suffix: list[int], files: Sequence[list[int]] = ()) -> list[int]:
        """Return the prompt for the middle, after any `files` that `encode_file` gave."""
        ids = self.token_ids
        prompt = self.tokenizer.special_tokens_around([])[0]
        if files:
            if "repository" in ids:
                prompt += [ids["repository"], *self.encode(f"{REPOSITORY_NAME}\n")]
            for file in files:
                prompt += file
            prompt += self.encode_file(SourceFile("current", ""))
        if self.suffix_first:
            return [*prompt, ids["prefix"], ids["suffix"], *suffix, ids["middle"], *prefix]
        return [*prompt, ids["prefix"], *prefix, ids["suffix"], *suffix, ids["middle"]]
