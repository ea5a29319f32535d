"""The tokenizer: text to token ids and back, from a model's vocabulary and the files beside it."""

import json
import re
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from latentserve.model.chat.ranked_vocabulary import (
    BYTE_OF,
    KIMI_CLASS,
    TEKKEN_CONFIG,
    TEKKEN_FILE,
    TIKTOKEN_FILE,
    read_tekken,
    read_tiktoken,
)
from latentserve.model.chat.template import ChatError, Message, check_template, render, render_unfinished
from latentserve.model.config import Config, read_text
from latentserve.model.digest import digest_of
from latentserve.model.errors import ModelError

VOCABULARY_FILES = ("tokenizer.json", TEKKEN_FILE, TIKTOKEN_FILE)  # the first that a folder has is read
TEMPLATE_FILE = "chat_template.jinja"
PROCESSOR_TEMPLATE_FILE = "chat_template.json"  # where transformers once saved a multimodal model's template
TEMPLATES_FOLDER = "additional_chat_templates"
TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
SPECIAL_TOKEN_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


class _Slot(NamedTuple):
    """One place in the post-processor's template, such as `[CLS] A [SEP] B [SEP]`: a text, or a special token."""

    text: int | None  # which text, or None for a special token
    token_id: int
    token_type: int


class Tokenizer:
    """A `tokenizers.Tokenizer`, with the special tokens and the chat templates that transformers would give it."""

    def __init__(self, inner: tokenizers.Tokenizer, named_tokens: dict[str, str], templates: dict[str, str]) -> None:
        inner.no_truncation()
        inner.no_padding()
        added = {token.content for token in inner.get_added_tokens_decoder().values()}
        inner.add_special_tokens(
            [token for token in named_tokens.values() if token not in added and inner.token_to_id(token) is not None]
        )
        self._inner = inner
        self._named_tokens = named_tokens
        self.templates = templates
        self._added = inner.get_added_tokens_decoder()
        self._decoders = _step_types(json.loads(inner.decoder.__getstate__())) if inner.decoder else set()
        self.size = max(inner.get_vocab().values(), default=-1) + 1
        self.special_ids = frozenset(token_id for token_id, token in self._added.items() if token.special)
        self.added_tokens = {token.content: token_id for token_id, token in self._added.items()}
        self.chat_template = templates.get("default")
        self.bos_token = named_tokens.get("bos_token")
        self.eos_token = named_tokens.get("eos_token")
        self.pad_token = named_tokens.get("pad_token")
        self.eos_token_id: int | None = inner.token_to_id(self.eos_token) if self.eos_token else None
        self.fim_token_ids: dict[str, int] = {}  # those that a GGUF file names, by their roles in fim.py
        self._extra_prefix: list[int] = []  # a BOS that the post-processor leaves out
        self._extra_suffix: list[int] = []  # an EOS that it leaves out

    @classmethod
    def load(cls, folder: Path | str, chat_template: str | None = None) -> "Tokenizer | None":
        """Load a folder's tokenizer, or return None if it has none. `chat_template` replaces all its own."""
        path = next((path for name in VOCABULARY_FILES if (path := Path(folder, name)).exists()), None)
        if not path:
            return None
        config = Config.read(path.with_name("tokenizer_config.json"), optional=True)
        added = _added_tokens(config)
        if path.name == TEKKEN_FILE:
            inner = read_tekken(path)
            config = config.with_defaults(**TEKKEN_CONFIG)
        elif path.name == TIKTOKEN_FILE:
            if config.get("tokenizer_class") != KIMI_CLASS:
                return None
            inner = read_tiktoken(path, {token_id: token.content for token_id, token in added.items()})
        else:
            inner = _read_json(path)
        legacy_map = Config.read(path.with_name("special_tokens_map.json"), optional=True)
        inner.add_tokens(list(added.values()))
        if chat_template is not None:
            check_template(chat_template)
        templates = _templates(config) if chat_template is None else {"default": chat_template}
        tokenizer = cls(inner, _named_tokens(legacy_map) | _named_tokens(config), templates)
        tokenizer._add_missing_bos_and_eos(bos=config.flag("add_bos_token"), eos=config.flag("add_eos_token"))
        tokenizer.fim_token_ids = dict(config.section("fim_token_ids").values)
        return tokenizer

    def _add_missing_bos_and_eos(self, *, bos: bool, eos: bool) -> None:
        """Add the BOS and the EOS that tokenizer_config.json asks for, where the post-processor leaves them out."""
        before, after = self._prefix_and_suffix()
        bos_id = self._inner.token_to_id(self.bos_token) if self.bos_token else None
        if bos and bos_id is not None and bos_id not in before:
            self._extra_prefix = [bos_id]
        if eos and self.eos_token_id is not None and self.eos_token_id not in after:
            self._extra_suffix = [self.eos_token_id]

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # Only the library's batch methods release the GIL.
        ids = self._inner.encode_batch_fast([text], add_special_tokens=False)[0].ids
        before, after = self.special_tokens_around(ids) if add_special_tokens else ([], [])
        return before + ids + after

    def encode_each(self, texts: Sequence[str]) -> list[list[int]]:
        """Tokenize several texts at once, without special tokens."""
        return [encoding.ids for encoding in self._inner.encode_batch_fast(list(texts), add_special_tokens=False)]

    def encode_continuation(self, text: str, encode: Callable[[str], list[int]] | None = None) -> list[int]:
        """Tokenize a text that follows another, without the space that some tokenizers put before a first word."""
        encode = encode or partial(self.encode, add_special_tokens=False)
        prefix = encode("\x01")
        with_prefix = encode(f"\x01{text}")
        return with_prefix[len(prefix) :] if with_prefix[: len(prefix)] == prefix else encode(text)

    def offsets(self, text: str) -> list[tuple[int, int]]:
        """Return where each of the text's own tokens starts and ends, in characters."""
        return self._inner.encode_batch([text], add_special_tokens=False)[0].offsets

    def special_tokens_around(self, ids: list[int]) -> tuple[list[int], list[int]]:
        """Return what `add_special_tokens` puts before and after these tokens. A BOS is never doubled."""
        before, after = self._prefix_and_suffix()
        if ids[: len(before)] == before:
            before = []
        return before, after

    def with_special_tokens(self, *texts: Sequence[int]) -> tuple[list[int], list[int]]:
        """Put the tokens of a text, or of a pair, among their special tokens. Returns the ids and the token types."""
        ids: list[int] = []
        types: list[int] = []
        for slot in self._slots[len(texts) - 1]:
            ids += [slot.token_id] if slot.text is None else texts[slot.text]
            types += [slot.token_type] * (len(ids) - len(types))
        return ids, types

    def _prefix_and_suffix(self) -> tuple[list[int], list[int]]:
        """Return the special tokens that go before a text, such as BOS, and those that go after it."""
        sample = self._inner.encode("a")
        in_text = [index for index, is_special in enumerate(sample.special_tokens_mask) if not is_special]
        in_text = in_text or [len(sample.ids)]
        return self._extra_prefix + sample.ids[: in_text[0]], sample.ids[in_text[-1] + 1 :] + self._extra_suffix

    @cached_property
    def _slots(self) -> tuple[list[_Slot], list[_Slot]]:
        """The post-processor's templates for one text and for a pair, as samples show them."""
        first = [_Slot(None, token_id, 0) for token_id in self._extra_prefix]
        last = [_Slot(None, token_id, 0) for token_id in self._extra_suffix]
        return first + _slots_of(self._inner.encode("a")) + last, _slots_of(self._inner.encode("a", "a"))

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return self._inner.decode_batch([list(ids)], skip_special_tokens=skip_special_tokens)[0]

    def token_bytes(self, token_id: int, starts_text: bool = False) -> bytes:
        """Return a token's bytes, which may be part of a character.

        `starts_text` says that the token is a text's first, whose leading space the decoder may drop.
        """
        data = self._bytes_mid_text(token_id)
        if starts_text and data.startswith(b" "):
            alone = self.decode([token_id], skip_special_tokens=False)
            return b" " * (len(alone) - len(alone.lstrip(" "))) + data.lstrip(b" ")
        return data

    def _bytes_mid_text(self, token_id: int) -> bytes:
        piece = self._inner.id_to_token(token_id) if 0 <= token_id < self.size else None
        if piece is None:
            return b""
        if token_id in self.special_ids:
            return piece.encode()
        if "ByteLevel" in self._decoders:
            try:
                return piece.encode() if token_id in self._added else bytes(map(BYTE_OF.__getitem__, piece))
            except KeyError:  # a character that stands for no byte, so the token is plain text
                return piece.encode()
        if "ByteFallback" in self._decoders and re.fullmatch("<0x[0-9A-Fa-f]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        # Decoders drop the space before a text's first token, so read the token in second place.
        return self.decode([token_id, token_id]).removeprefix(self.decode([token_id])).encode()

    def render_chat(
        self,
        messages: list[Message],
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        **variables: Any,
    ) -> str:
        """Apply the chat template. It writes any BOS itself, so encode the result without special tokens.

        `continue_final_message` leaves the last message open, and overrides `add_generation_prompt`.
        """
        template = self.templates.get("tool_use", self.chat_template) if tools is not None else self.chat_template
        if template is None:
            raise ChatError("The model has no chat template. Send a plain prompt, or start with --chat-template.")
        if not messages:
            raise ChatError("A chat needs at least one message.")
        settings = {"tools": tools, "add_generation_prompt": add_generation_prompt and not continue_final_message}
        variables = {"documents": None, **self._named_tokens, **variables, **settings}
        return (render_unfinished if continue_final_message else render)(template, messages, variables)

    def difference(self, other: "Tokenizer") -> str | None:
        """Describe the first id whose token differs in `other`, or return None. Added tokens may differ."""
        ours = self._inner.get_vocab(with_added_tokens=False)
        theirs = other._inner.get_vocab(with_added_tokens=False)
        # One tokenizer may list an added token in its vocabulary, and another only beside it.
        ignored = (self._added.keys() | other._added.keys()) - (set(ours.values()) & set(theirs.values()))
        ours = {token: id for token, id in ours.items() if id not in ignored}
        theirs = {token: id for token, id in theirs.items() if id not in ignored}
        if ours == theirs:
            return None
        token_id = min(token_id for _, token_id in ours.items() ^ theirs.items())
        return f"token {token_id} is {other._inner.id_to_token(token_id)!a}, not {self._inner.id_to_token(token_id)!a}"

    @cached_property
    def digest(self) -> str:
        """A digest of all that decides a prompt's tokens, for the fingerprint."""
        named = sorted(self._named_tokens.items())
        templates = sorted(self.templates.items())
        return digest_of([self.to_json(), named, templates, *self._extra_prefix, *self._extra_suffix])

    def to_json(self) -> str:
        return self._inner.to_str()


def _slots_of(sample: tokenizers.Encoding) -> list[_Slot]:
    slots: list[_Slot] = []
    columns = sample.sequence_ids, sample.ids, sample.special_tokens_mask, sample.type_ids
    for text, token_id, is_special, token_type in zip(*columns, strict=True):
        slot = _Slot(None, token_id, token_type) if is_special else _Slot(text or 0, 0, token_type)
        if is_special or slots[-1:] != [slot]:  # the sample's text may be several tokens
            slots.append(slot)
    return slots


def _read_json(path: Path) -> tokenizers.Tokenizer:
    text = read_text(path)
    try:
        return tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise ModelError(f"{path} is not a valid tokenizer: {error}.") from error


def _step_types(decoder: dict[str, Any]) -> set[str]:
    return {decoder["type"]}.union(*map(_step_types, decoder.get("decoders", [])))


def _added_tokens(config: Config) -> dict[int, tokenizers.AddedToken]:
    """Return tokenizer_config.json's added tokens, by id. Any that tokenizer.json lacks take the next ids, in order."""
    added = config.section("added_tokens_decoder").values
    try:
        return {int(token_id): _added_token(added[token_id]) for token_id in sorted(added, key=int)}
    except (TypeError, KeyError, ValueError) as error:
        raise config.error("added_tokens_decoder", "must give a token, with its content, for each id") from error


def _added_token(entry: dict[str, Any]) -> tokenizers.AddedToken:
    return tokenizers.AddedToken(entry["content"], **{flag: entry[flag] for flag in TOKEN_FLAGS if flag in entry})


def _named_tokens(config: Config) -> dict[str, str]:
    tokens = {}
    for name in filter(config.get, SPECIAL_TOKEN_NAMES):
        given = config.get(name)
        text = given.get("content") if isinstance(given, dict) else given
        if not isinstance(text, str):
            raise config.error(name, "must be a token's text")
        tokens[name] = text
    return tokens


def _templates(config: Config) -> dict[str, str]:
    """Return the templates by name. A chat_template.jinja takes the place of whatever tokenizer_config.json holds."""
    additional = {path.stem: read_text(path) for path in config.path.with_name(TEMPLATES_FOLDER).glob("*.jinja")}
    if (path := config.path.with_name(TEMPLATE_FILE)).exists():
        return {"default": read_text(path)} | additional
    if not config.get("chat_template"):
        config = Config.read(config.path.with_name(PROCESSOR_TEMPLATE_FILE), optional=True)
    given = config.get("chat_template", [])
    if isinstance(given, str):
        return {"default": given} | additional
    try:
        return {entry["name"]: entry["template"] for entry in given} | additional
    except (TypeError, KeyError) as error:
        raise config.error("chat_template", "must be a template or a list of named ones") from error
