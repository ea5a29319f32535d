"""A GGUF file's vocabulary and chat templates, as the tokenizer's files that they were made from."""

from enum import IntEnum
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from latentserve.model.fields import Fields, ModelError
from latentserve.model.sources.gguf.splitting import SPLITTINGS

SPACE = "\u2581"
ROLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
# A file names one or two end tokens. These are the others that its generation_config.json would have listed.
ENDS = {
    "<|im_end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
}
ENDS |= {"<end_of_turn>", "<turn|>", "<|tool_response>", "<|user|>", "<|observation|>"}
BEGUN = (
    "llama-bpe",
    "llama3",
    "llama-v3",
    "falcon3",
    "lfm2",
    "tekken",
    "pixtral",
)  # with BOS, unless the file says not
PHIS_PLAIN = ("<unk>", "<s>", "<|endoftext|>")  # Phi-3's other marks take the space after them
MOST_TOKEN_LENGTH = 1024


class Kind(IntEnum):
    NORMAL, UNKNOWN, CONTROL, ADDED, UNUSED, BYTE = range(1, 7)


class Vocabulary:
    def __init__(self, metadata: Fields) -> None:
        self.metadata, self.tokens = metadata, self._list(metadata, "tokens", str)
        self.kinds = self._list(metadata, "token_type", int) or [Kind.NORMAL] * len(self.tokens)
        if len(self.kinds) != len(self.tokens):
            raise metadata.refusal("tokenizer.ggml.token_type", f"must have {len(self.tokens)} entries")

    def end_tokens(self) -> list[int]:
        named = (self.metadata.integers(f"tokenizer.ggml.{role}_token_id") for role in ("eos", "eot", "eom"))
        marks = {self.tokens[id]: id for id in self._added()}
        within_an_answer = {"<|end|>"} if "<|call|>" in marks else set()  # in Harmony
        return sorted(
            {*(id for ids in named for id in ids), *(marks[text] for text in ENDS & marks.keys() - within_an_answer)}
        )

    def config(self) -> dict[str, Any]:
        ids = {role: self.metadata.get(f"tokenizer.ggml.{key}_token_id") for key, role in ROLES.items()}
        config: dict[str, Any] = {role: self.tokens[id] for role, id in ids.items() if id in range(len(self.tokens))}
        usually = (
            self.metadata.get("tokenizer.ggml.model") == "llama" or self.metadata.get("tokenizer.ggml.pre") in BEGUN
        )
        config["add_bos_token"] = self.metadata.flag("tokenizer.ggml.add_bos_token", usually)
        templates = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
        named = [
            {"name": name, "template": str(self.metadata.get(key))}
            for name, key in templates.items()
            if key in self.metadata
        ]
        return config | {"chat_template": named}

    def tokenizer(self) -> Tokenizer:
        kind = self.metadata.assuming(**{"tokenizer.ggml.model": "none"}).choice(
            "tokenizer.ggml.model", "gpt2", "llama", "gemma4"
        )
        ids = {token: id for id, token in reversed(list(enumerate(self.tokens))) if self.kinds[id] != Kind.UNUSED}
        try:
            tokenizer = self._byte_level(ids) if kind == "gpt2" else self._sentencepiece(ids)
        except ModelError:
            raise
        except Exception as error:  # the library raises nothing narrower
            raise ModelError(f"{self.metadata.path} holds no valid tokenizer: {error}.") from error
        strips = self.metadata.get("general.architecture") == "phi3" and kind == "llama"
        tokenizer.add_tokens(
            [
                AddedToken(
                    text,
                    special=self.kinds[id] != Kind.ADDED,
                    normalized=False,
                    rstrip=strips and text not in PHIS_PLAIN,
                )
                for id in self._added()
                if (text := self.tokens[id]) and tokenizer.token_to_id(text) == id
            ]
        )
        return tokenizer

    def _byte_level(self, ids: dict[str, int]) -> Tokenizer:
        if not (splitting := SPLITTINGS.get(str(self.metadata.get("tokenizer.ggml.pre")))):
            raise self.metadata.refusal("tokenizer.ggml.pre", "latentserve does not know that way to split text")
        tokenizer = Tokenizer(models.BPE(ids, self._merges(), ignore_merges=splitting.whole_words))
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(False, use_regex=False)])
        tokenizer.normalizer, tokenizer.decoder = (
            normalizers.NFC() if splitting.composed else None,
            decoders.ByteLevel(),
        )
        return tokenizer

    def _sentencepiece(self, ids: dict[str, int]) -> Tokenizer:
        ids |= {token.replace(" ", SPACE): id for token, id in ids.items() if token.replace(" ", SPACE) not in ids}
        ids = {token: id for token, id in ids.items() if " " not in token or ids[token.replace(" ", SPACE)] != id}
        tokenizer = Tokenizer(models.BPE(ids, self._merges() or self._merges_by_score(ids), byte_fallback=True))
        leads = self.metadata.flag("tokenizer.ggml.add_space_prefix", True)
        tokenizer.normalizer = normalizers.Sequence(
            [normalizers.Prepend(SPACE)] * leads + [normalizers.Replace(" ", SPACE)]
        )
        steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1)] * leads)
        return tokenizer

    def _merges(self) -> list[tuple[str, str]]:
        cuts = ((merge, merge.find(" ", 1)) for merge in self._list(self.metadata, "merges", str))
        return [(merge[:cut], merge[cut + 1 :]) for merge, cut in cuts]

    def _merges_by_score(self, ids: dict[str, int]) -> list[tuple[str, str]]:
        """SentencePiece joins first the neighbours whose token scores highest."""
        scores = self._list(self.metadata, "scores", float)
        best_first = sorted(
            (token for token in ids if len(token) <= MOST_TOKEN_LENGTH),
            key=lambda token: (-scores[ids[token]], ids[token]),
        )
        pairs = (
            (token[:cut], token[cut:])
            for token in best_first
            if self.kinds[ids[token]] in (Kind.NORMAL, Kind.ADDED)
            for cut in range(len(token) - 1, 0, -1)
        )
        return [(left, right) for left, right in pairs if left in ids and right in ids]

    def _added(self) -> list[int]:
        return [id for id, kind in enumerate(self.kinds) if kind in (Kind.UNKNOWN, Kind.CONTROL, Kind.ADDED)]

    @staticmethod
    def _list(metadata: Fields, name: str, kind: type) -> list[Any]:
        values = metadata.get(key := f"tokenizer.ggml.{name}", [])
        if not isinstance(values, list) or not all(type(value) is kind for value in values[:1]):
            raise metadata.refusal(key, f"must be a list of {kind.__name__}")
        return values
