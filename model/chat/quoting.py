"""Guarding against prompt injection by special tokens: a message that spells one must not become that token.

Such text is replaced by a secret alias while the template runs. Afterwards the two are swapped: the template's own
special tokens become aliases, and the messages' aliases become their text again. A second tokenizer, which knows the
special tokens only by their aliases, encodes the result. A prompt with no such text goes to the ordinary tokenizer.
"""

import json
import re
import secrets
from bisect import bisect_right
from collections.abc import Collection
from functools import cached_property, partial
from typing import Any

import tokenizers

from latentserve.model.chat.template import check_time
from latentserve.model.chat.tokenizer import Tokenizer


class Quoting:
    """Quotes the `control_tokens`, which are the texts of the tokens that give a prompt its structure."""

    def __init__(self, tokenizer: Tokenizer, control_tokens: Collection[str]) -> None:
        self.tokenizer = tokenizer
        self.secret = f"q{secrets.token_hex(8)}"
        self.aliases = {control: f"{self.secret}{index}q" for index, control in enumerate(control_tokens)}
        self.swaps = self.aliases | {alias: control for control, alias in self.aliases.items()}
        self.control_regex = _any_of(control_tokens)
        self.alias_regex = re.compile(rf"{self.secret}\d+q")
        self.either_regex = re.compile(f"{self.alias_regex.pattern}|{self.control_regex.pattern}")

    def quoted(self, value: Any, keep: Collection[str] = ()) -> Any:
        """Return a JSON value with an alias for each control in any of its strings, apart from those to `keep`."""
        check_time()
        if isinstance(value, str):
            return self.control_regex.sub(partial(self._alias, keep), value)
        if isinstance(value, dict):
            return {self.quoted(key, keep): self.quoted(item, keep) for key, item in value.items()}
        return [self.quoted(item, keep) for item in value] if isinstance(value, list) else value

    def encode(self, text: str) -> list[int]:
        """Tokenize a rendered chat, which already has any BOS. What was quoted becomes plain text."""
        if self.secret not in text:
            return self.tokenizer.encode(text, add_special_tokens=False)
        renamed, true_ids = self._renamed_tokenizer
        encoded = renamed.encode_batch_fast([self._swap(text)], add_special_tokens=False)[0]
        return [true_ids.get(token_id, token_id) for token_id in encoded.ids]

    def offsets(self, text: str) -> tuple[str, list[tuple[int, int]]]:
        """Return a rendered chat without its aliases, and where each of `encode`'s tokens stands in that text."""
        if self.secret not in text:
            return text, self.tokenizer.offsets(text)
        swapped = self._swap(text)
        alias_ends = [0]
        shifts = [0]  # how much longer the swapped text is, up to each of those ends
        for match in self.alias_regex.finditer(swapped):
            alias_ends.append(match.end())
            shifts.append(shifts[-1] + len(match[0]) - len(self.swaps[match[0]]))

        def unshift(offset: int) -> int:
            return offset - shifts[bisect_right(alias_ends, offset) - 1]

        renamed, _ = self._renamed_tokenizer
        spans = renamed.encode_batch([swapped], add_special_tokens=False)[0].offsets
        plain = self.alias_regex.sub(lambda match: self.swaps[match[0]], text)
        return plain, [(unshift(start), unshift(end)) for start, end in spans]

    def _alias(self, keep: Collection[str], match: re.Match[str]) -> str:
        check_time()
        return match[0] if match[0] in keep else self.aliases[match[0]]

    def _swap(self, text: str) -> str:
        """Turn the template's controls into aliases, and the quoted aliases back into their text."""
        return self.either_regex.sub(lambda match: self.swaps.get(match[0], match[0]), text)

    @cached_property
    def _renamed_tokenizer(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """The second tokenizer, and the true id of each of its added tokens, which it numbers afresh."""
        saved = json.loads(self.tokenizer.to_json())
        for token in saved["added_tokens"]:
            token["content"] = self.aliases.get(token["content"], token["content"])
        renamed = tokenizers.Tokenizer.from_str(json.dumps(saved))
        true_ids = {token["content"]: token["id"] for token in saved["added_tokens"]}
        return renamed, {id: true_ids[token.content] for id, token in renamed.get_added_tokens_decoder().items()}


def _any_of(words: Collection[str]) -> re.Pattern[str]:
    """Compile a regex for the longest of these words, as a trie, so that a thousand cost no more than a few."""

    def trie(suffixes: list[str]) -> str:
        firsts = dict.fromkeys(suffix[0] for suffix in suffixes if suffix)
        branches = [re.escape(first) + trie([rest[1:] for rest in suffixes if rest[:1] == first]) for first in firsts]
        if branches and "" in suffixes:
            return f"(?:{'|'.join(branches)})?"
        return f"(?:{'|'.join(branches)})" if len(branches) > 1 else "".join(branches)

    return re.compile(trie(list(words)) or "(?!)")
