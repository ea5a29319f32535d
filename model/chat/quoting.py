"""Keeping text that spells a control token from becoming that token.

Such text is swapped for a secret word while the template runs. A second tokenizer, in which the control tokens have
those secret names, then reads the prompt with the two swapped back. A prompt with no such text never meets it.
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
    def __init__(self, tokenizer: Tokenizer, controls: Collection[str]) -> None:
        self.tokenizer, self.secret = tokenizer, f"q{secrets.token_hex(8)}"
        self.aliases = {control: f"{self.secret}{index}q" for index, control in enumerate(controls)}
        self.swaps = self.aliases | {alias: control for control, alias in self.aliases.items()}
        self.controls, self.alias = _any_of(controls), re.compile(rf"{self.secret}\d+q")
        self.either = re.compile(f"{self.alias.pattern}|{self.controls.pattern}")

    def quoted(self, value: Any, but: Collection[str] = ()) -> Any:
        """Of every string within a JSON value."""
        check_time()
        if isinstance(value, str):
            return self.controls.sub(partial(self._alias, but), value)
        if isinstance(value, dict):
            return {self.quoted(key, but): self.quoted(part, but) for key, part in value.items()}
        return [self.quoted(part, but) for part in value] if isinstance(value, list) else value

    def _alias(self, but: Collection[str], found: re.Match[str]) -> str:
        check_time()
        return found[0] if found[0] in but else self.aliases[found[0]]

    def encode(self, text: str) -> list[int]:
        """A rendered chat, which has any BOS of its own."""
        if self.secret not in text:
            return self.tokenizer.encode(text, add_special_tokens=False)
        renamed, true_ids = self._renamed
        encoded = renamed.encode_batch_fast([self._swapped(text)], add_special_tokens=False)[0]
        return [true_ids.get(id, id) for id in encoded.ids]

    def offsets(self, text: str) -> tuple[str, list[tuple[int, int]]]:
        """The text as it reads, and where each of `encode`'s tokens stands in that."""
        if self.secret not in text:
            return text, self.tokenizer.offsets(text)
        swapped, ends, shifts = self._swapped(text), [0], [0]
        for found in self.alias.finditer(swapped):
            ends.append(found.end())
            shifts.append(shifts[-1] + len(found[0]) - len(self.swaps[found[0]]))
        spans = self._renamed[0].encode_batch([swapped], add_special_tokens=False)[0].offsets
        moved = [
            (start - shifts[bisect_right(ends, start) - 1], end - shifts[bisect_right(ends, end) - 1])
            for start, end in spans
        ]
        return self.alias.sub(lambda found: self.swaps[found[0]], text), moved

    def _swapped(self, text: str) -> str:
        return self.either.sub(lambda found: self.swaps.get(found[0], found[0]), text)

    @cached_property
    def _renamed(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """Added tokens are numbered afresh there."""
        described = json.loads(self.tokenizer.to_json())
        for token in described["added_tokens"]:
            token["content"] = self.aliases.get(token["content"], token["content"])
        renamed = tokenizers.Tokenizer.from_str(json.dumps(described))
        true_ids = {token["content"]: token["id"] for token in described["added_tokens"]}
        return renamed, {id: true_ids[token.content] for id, token in renamed.get_added_tokens_decoder().items()}


def _any_of(words: Collection[str]) -> re.Pattern[str]:
    """As a tree of their beginnings, so that a thousand words cost no more than a few. The longest wins."""

    def tree(endings: list[str]) -> str:
        firsts = dict.fromkeys(ending[0] for ending in endings if ending)
        ways = [re.escape(first) + tree([one[1:] for one in endings if one[:1] == first]) for first in firsts]
        return f"(?:{'|'.join(ways)}){'?' * ('' in endings)}" if len(ways) + ("" in endings) > 1 else "".join(ways)

    return re.compile(tree(list(words)) or "(?!)")
