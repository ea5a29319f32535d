"""A GGUF file's vocabulary and chat templates, turned back into the tokenizer files that they were made from."""

from enum import IntEnum
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers

from latentserve.model.chat.pretokenizers import PRE_TOKENIZERS
from latentserve.model.chat.ranked_vocabulary import byte_level, merges_of
from latentserve.model.config import Config
from latentserve.model.errors import ModelError

SPACE = "\u2581"  # SentencePiece's sign for a space
SPECIAL_TOKEN_NAMES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
# The keys that name tokens for filling in the middle, with their roles. The first three are older, and the later win.
FIM_ROLES = {
    "prefix": "prefix",
    "suffix": "suffix",
    "middle": "middle",
    "fim_pre": "prefix",
    "fim_suf": "suffix",
    "fim_mid": "middle",
    "fim_pad": "pad",
    "fim_rep": "repository",
    "fim_sep": "file",
}
SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}  # the default ids, for a file that gives none
# A file names one or two end tokens. These are the others that its generation_config.json would have listed.
END_TOKENS = {
    *("<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|return|>"),
    *("<|call|>", "<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<|user|>", "<|observation|>"),
    *("<EOT>", f"{SPACE}<EOT>", "[EOT]", "[EOS]", "<end_of_utterance>", f"<\uff5cend{SPACE}of{SPACE}sentence\uff5c>"),
}
END_TOKENS_IF_CONTROL = {"</s>"}  # Gemma has it too, as an HTML tag
# With these pre-tokenizers a text starts with BOS, unless the file says not.
ADDS_BOS = ("llama-bpe", "llama3", "llama-v3", "falcon3", "lfm2", "tekken", "pixtral")
PHI3_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")  # Phi-3's other added tokens take the space after them


class TokenType(IntEnum):
    """The values of `tokenizer.ggml.token_type`. llama.cpp calls ADDED "user defined"."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    ADDED = 4
    UNUSED = 5
    BYTE = 6


class Vocabulary:
    """The tokenizer that a file's `tokenizer.` keys describe."""

    def __init__(self, metadata: Config, size: int | None = None) -> None:
        """`size` is the model's vocabulary size. Ollama lists image tokens past it, which have no embedding."""
        tokens = self._list(metadata, "tokens", str)
        types = self._list(metadata, "token_type", int) or [TokenType.NORMAL] * len(tokens)
        if len(types) != len(tokens):
            raise metadata.error("tokenizer.ggml.token_type", f"must have {len(tokens)} entries")
        self.tokens = tokens[:size]
        self.types = types[:size]
        self.is_gemma4 = "gemma4" in (metadata.get("tokenizer.ggml.model"), metadata.get("tokenizer.ggml.pre"))
        self.is_sentencepiece = metadata.get("tokenizer.ggml.model") == "llama" and not self.is_gemma4
        default_ids = SENTENCEPIECE_IDS if self.is_sentencepiece else {}
        self.metadata = metadata.with_defaults(
            **{f"tokenizer.ggml.{role}_token_id": id for role, id in default_ids.items()}
        )

    def end_tokens(self) -> list[int]:
        """Return the ids of the tokens that end an answer."""
        keys = ("eos_token_id", "eos_token_ids", "eot_token_id", "eom_token_id")
        named = {id for key in keys for id in self.metadata.integers(f"tokenizer.ggml.{key}")}
        added = {self.tokens[id]: id for id in self._added_ids()}
        within_an_answer = {"<|end|>"} if "<|call|>" in added else set()  # in Harmony it ends only one message
        known = {added[text] for text in END_TOKENS & added.keys() - within_an_answer}
        known |= {
            added[text] for text in END_TOKENS_IF_CONTROL & added.keys() if self.types[added[text]] == TokenType.CONTROL
        }
        return sorted(named | known)

    def config(self) -> dict[str, Any]:
        """Return the content of tokenizer_config.json."""
        ids = {role: self.metadata.get(f"tokenizer.ggml.{key}_token_id") for key, role in SPECIAL_TOKEN_NAMES.items()}
        config: dict[str, Any] = {role: self.tokens[id] for role, id in ids.items() if id in range(len(self.tokens))}
        adds_bos = self.is_sentencepiece or self.metadata.get("tokenizer.ggml.pre") in ADDS_BOS
        # Gemma 4 needs its BOS, though its first files said that it did not.
        config["add_bos_token"] = self.is_gemma4 or self.metadata.flag("tokenizer.ggml.add_bos_token", adds_bos)
        config["add_eos_token"] = self.metadata.flag("tokenizer.ggml.add_eos_token")
        fim_ids = ((role, self.metadata.get(f"tokenizer.ggml.{key}_token_id")) for key, role in FIM_ROLES.items())
        config["fim_token_ids"] = {role: id for role, id in fim_ids if id in range(len(self.tokens))}
        templates = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
        named = [
            {"name": name, "template": str(self.metadata.get(key))}
            for name, key in templates.items()
            if key in self.metadata
        ]
        return config | {"chat_template": named}

    def tokenizer(self) -> Tokenizer:
        """Build the tokenizer, which saves as tokenizer.json."""
        metadata = self.metadata.with_defaults(**{"tokenizer.ggml.model": "none"})  # so that a missing key is refused
        kind = metadata.choice("tokenizer.ggml.model", "gpt2", "llama", "gemma4")
        self.metadata.expect("tokenizer.ggml.normalizer.lowercase", False)
        self.metadata.expect("tokenizer.ggml.normalizer.strip_accents", False)
        if not self.is_sentencepiece:  # for SentencePiece, llama.cpp reads only add_space_prefix
            self.metadata.expect("tokenizer.ggml.metaspace.prepend_scheme", "never")
        # The order is reversed so that a token that is listed twice keeps its lowest id.
        ids = {token: id for id, token in reversed(list(enumerate(self.tokens))) if self.types[id] != TokenType.UNUSED}
        try:
            tokenizer = self._byte_level(ids) if kind == "gpt2" else self._sentencepiece(ids)
        except ModelError:
            raise
        except Exception as error:  # the library raises nothing narrower
            raise ModelError(f"{self.metadata.path} holds no valid tokenizer: {error}.") from error
        strips_space = self.metadata.get("general.architecture") == "phi3" and kind == "llama"
        added = {id: self._added_token(id, strips_space) for id in self._added_ids() if self.tokens[id]}
        tokenizer.add_tokens([token for id, token in added.items() if tokenizer.token_to_id(token.content) == id])
        return tokenizer

    def _added_token(self, id: int, strips_space: bool) -> AddedToken:
        """Return a token that is matched before any merge. Gemma 3's runs of spaces are such tokens."""
        text = self.tokens[id]
        special = self.types[id] != TokenType.ADDED
        spelled = text.replace(" ", SPACE)
        if not special and self._respells_spaces and SPACE in spelled:
            return AddedToken(spelled, special=False, normalized=True)
        return AddedToken(text, special=special, normalized=False, rstrip=strips_space and text not in PHI3_UNSTRIPPED)

    @property
    def _adds_space_prefix(self) -> bool:
        return self.metadata.flag("tokenizer.ggml.add_space_prefix", self.is_sentencepiece)

    @property
    def _respells_spaces(self) -> bool:
        """Whether added tokens are respelled with `SPACE`, as in tokenizer.json. llama.cpp's converter writes spaces.

        They cannot be if a space is put before each text, as the library would put one before each of them too.
        """
        return (self.is_sentencepiece or self.is_gemma4) and not self._adds_space_prefix

    def _byte_level(self, ids: dict[str, int]) -> Tokenizer:
        if not (pre_tokenizer := PRE_TOKENIZERS.get(str(self.metadata.get("tokenizer.ggml.pre")))):
            raise self.metadata.error("tokenizer.ggml.pre", "latentserve does not know that way to split text")
        self.metadata.expect("tokenizer.ggml.add_space_prefix", False)
        if not (merges := self._merges()):
            if (
                self.metadata.get("tokenizer.ggml.pre") != "kimi-k2"
            ):  # Kimi's ids are tiktoken's ranks, which imply merges
                raise self.metadata.error("tokenizer.ggml.merges", "byte-level BPE needs them")
            merges = merges_of(
                (token for id, token in enumerate(self.tokens) if self.types[id] == TokenType.NORMAL), ids
            )
        tokenizer = byte_level(
            models.BPE(ids, merges, ignore_merges=pre_tokenizer.ignore_merges), pre_tokenizer.patterns
        )
        if self.metadata.flag("tokenizer.ggml.normalizer.nfc", pre_tokenizer.nfc):
            tokenizer.normalizer = normalizers.NFC()
        return tokenizer

    def _sentencepiece(self, ids: dict[str, int]) -> Tokenizer:
        self.metadata.expect("tokenizer.ggml.normalizer.nfc", False)
        if self._respells_spaces:  # each token's id moves to its spelling with `SPACE`, unless that is already a token
            ids |= {token.replace(" ", SPACE): id for token, id in ids.items() if token.replace(" ", SPACE) not in ids}
            ids = {token: id for token, id in ids.items() if " " not in token or ids[token.replace(" ", SPACE)] != id}
        tokenizer = Tokenizer(models.BPE(ids, self._merges() or self._merges_by_score(ids), byte_fallback=True))
        prefixed = self._adds_space_prefix
        tokenizer.normalizer = normalizers.Sequence(
            [normalizers.Prepend(SPACE)] * prefixed + [normalizers.Replace(" ", SPACE)]
        )
        steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1)] * prefixed)
        return tokenizer

    def _merges(self) -> list[tuple[str, str]]:
        cuts = ((merge, merge.find(" ", 1)) for merge in self._list(self.metadata, "merges", str))
        return [(merge[:cut], merge[cut + 1 :]) for merge, cut in cuts]

    def _merges_by_score(self, ids: dict[str, int]) -> list[tuple[str, str]]:
        """Derive the merges from the scores: SentencePiece joins first the neighbours whose token scores highest."""
        scores = self._list(self.metadata, "scores", float)
        mergeable = (token for token, id in ids.items() if self.types[id] in (TokenType.NORMAL, TokenType.ADDED))
        return merges_of(sorted(mergeable, key=lambda token: (-scores[ids[token]], ids[token])), ids)

    def _added_ids(self) -> list[int]:
        return [
            id for id, kind in enumerate(self.types) if kind in (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.ADDED)
        ]

    @staticmethod
    def _list(metadata: Config, name: str, kind: type) -> list[Any]:
        key = f"tokenizer.ggml.{name}"
        values = metadata.get(key, [])
        if not isinstance(values, list) or not all(type(value) is kind for value in values[:1]):
            raise metadata.error(key, f"must be a list of {kind.__name__}")
        return values
