"""The folder that a GGUF file is served from: links to its shards, beside the files that its header stands for."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from latentserve.kernels.cache_folder import cache_folder, entry_lock
from latentserve.kernels.staging import staged
from latentserve.model.config import Config
from latentserve.model.digest import digest_of, file_digest
from latentserve.model.errors import ModelError
from latentserve.model.gguf import types
from latentserve.model.gguf.architectures import config_of
from latentserve.model.gguf.header import Header, read_header
from latentserve.model.gguf.metadata import GgufModel
from latentserve.model.gguf.tensors import as_published
from latentserve.model.gguf.vocabulary import Vocabulary
from latentserve.model.loader.manifest import matches_manifest, write_manifest
from latentserve.model.weights.source import StoredTensor

NAME_DIGITS = 16
SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
SAMPLING |= {"penalty_repeat": "repetition_penalty"}


def folder_for(path: Path, *, tokenizer: bool = True) -> Path:
    """Without its `tokenizer`, a file whose vocabulary cannot be read is still served."""
    header = read_header(path.absolute())
    key = digest_of([header.paths, header.digest, tokenizer, *map(file_digest, _our_sources())])
    folder = cache_folder() / "gguf" / key[:NAME_DIGITS]
    with entry_lock(folder):
        if not (matches_manifest(folder) and all(map(Path.exists, _links(folder, header)))):
            _write(folder, header, _files(header, tokenizer))
    return folder


def open_folder(folder: Path) -> tuple[list[Path], dict[str, StoredTensor]]:
    """The shards, and their tensors."""
    if not (link := min(folder.glob("*.gguf"), default=None)):
        raise ModelError(f"{folder / 'config.json'} is that of a GGUF file. Give the file itself.")
    header = read_header(link.readlink() if link.is_symlink() else link)
    if header.digest != Config.read(folder / "config.json").section("quantization_config").get("header"):
        raise ModelError(f"{header.paths[0]} changed while it was being loaded. Try again once it has been saved.")
    return header.paths, as_published(GgufModel(header))


def folders() -> Iterator[tuple[Path, Path]]:
    """Yield the first shard and the folder, for each folder that `folder_for` has written."""
    links = list(cache_folder().glob(f"gguf/{'[0-9a-f]' * NAME_DIGITS}/00000.gguf"))
    return ((link.readlink(), link.parent) for link in links if link.is_symlink())


def _files(header: Header, tokenizer: bool) -> dict[str, str]:
    metadata, model = header.metadata, GgufModel(header)
    config = config_of(model)
    for entry in model.entries.values():
        types.check_readable(entry)
    vocabulary = Vocabulary(metadata, config["vocab_size"])
    sampling = {name: metadata.get(f"general.sampling.{key}") for key, name in SAMPLING.items()}
    sampling["suppress_tokens"] = metadata.get("tokenizer.ggml.suppress_tokens")
    files: dict[str, Any] = {"config.json": config | {"eos_token_id": vocabulary.end_tokens()}}
    files |= {"generation_config.json": sampling, "tokenizer_config.json": vocabulary.config()}
    texts = {name: json.dumps(values, indent=2) for name, values in files.items()}
    try:
        return texts | ({"tokenizer.json": vocabulary.tokenizer().to_str()} if tokenizer else {})
    except ModelError as error:
        raise ModelError(f"{error} Name the model that it was made from in --tokenizer.") from error


def _links(folder: Path, header: Header) -> list[Path]:
    return [folder / f"{number:05}.gguf" for number in range(len(header.paths))]


def _write(folder: Path, header: Header, files: dict[str, str]) -> None:
    try:
        for shard, other in folders():
            if not shard.exists():
                shutil.rmtree(other, ignore_errors=True)
        shutil.rmtree(folder, ignore_errors=True)
        with staged(folder, durable=True) as staging:
            staging.mkdir()
            for name, text in files.items():
                (staging / name).write_text(text, encoding="utf-8")
            for link, shard in zip(_links(staging, header), header.paths, strict=True):
                link.symlink_to(shard)
            write_manifest(staging)
    except OSError as error:
        advice = "Set LATENTSERVE_CACHE_DIR to a writable folder."
        raise ModelError(f"Cannot write to {folder.parent}: {error.strerror}. {advice}") from error


def _our_sources() -> list[Path]:
    """Return the modules that decide what a folder holds, so that a change to any of them writes it again."""
    model = Path(__file__).parents[1]
    patterns = "gguf/*.py", "families/*.py", "chat/pretokenizers.py", "chat/ranked_vocabulary.py"
    return [Path(__file__), *(path for pattern in patterns for path in sorted(model.glob(pattern)))]
