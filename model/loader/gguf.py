"""Serving from a GGUF file: choosing the file that a name means, and making the folder that stands for it.

That folder is in the cache. It has links to the shards, beside the config and the tokenizer that their header implies,
so the rest of loading treats it as any other checkpoint.
"""

import json
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from latentserve.kernels.cache_folder import cache_folder, entry_lock
from latentserve.kernels.staging import staged
from latentserve.model.config import Config
from latentserve.model.digest import digest_of, file_digest
from latentserve.model.errors import ModelError
from latentserve.model.families.registry import gguf_architecture
from latentserve.model.gguf.header import Header, read_header, shard_names
from latentserve.model.gguf.metadata import GgufModel, to_config
from latentserve.model.gguf.tensors import published_tensors
from latentserve.model.gguf.types import check_readable
from latentserve.model.gguf.vocabulary import Vocabulary
from latentserve.model.loader.hub import Snapshot, list_files
from latentserve.model.loader.manifest import matches_manifest, write_manifest
from latentserve.model.weights.source import StoredTensor

TYPE_IN_NAME = re.compile(
    r"(?:.*?[-._])??((?:UD-)?(?:I?Q\d|TQ\d|B?F16|F32|FP16|MXFP4)\w*)(?:-\d{5}-of-\d{5})?\.gguf", re.IGNORECASE
)
NOT_A_MODEL = re.compile(r"(.*[-._])?mmproj|imatrix|mtp-", re.IGNORECASE)  # matches the files that accompany a model
NAME_DIGITS = 16
# The keys under `general.sampling.`, and their names in a generation_config.json.
SAMPLING_NAMES = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
# The code that decides what a folder holds, below model/. A change to any of it gives the folder a new name.
FOLDER_SOURCES = "loader/gguf.py", "gguf/*.py", "families/*.py", "chat/pretokenizers.py", "chat/ranked_vocabulary.py"


def models_among(names: Iterable[str]) -> list[str]:
    """Return the first shard of each model among these file names."""
    files = (name for name in names if name.lower().endswith(".gguf"))
    return sorted({shard_names(name)[0] for name in files if not NOT_A_MODEL.match(PurePosixPath(name).name)})


def models_in(folder: Path) -> list[str]:
    """Return the models in a folder and in its subfolders, where publishers keep a type that has several shards."""
    names = (path.relative_to(folder).as_posix() for path in (*folder.glob("*"), *folder.glob("*/*")))
    return models_among(name for name in names if not name.startswith("."))


def type_of(name: str) -> str:
    """Return the type that a file's name gives, such as Q4_K_M, or else the whole name."""
    match = TYPE_IN_NAME.fullmatch(PurePosixPath(name).name)
    return match[1].upper() if match else name


def choose(where: str, names: list[str], wanted: str | None) -> str:
    """Return the one model among `names` that `wanted`, a type or a file name, means. `where` is for the error."""
    matching = _matching(names, wanted)
    if len(matching) == 1:
        return matching[0]
    if not names:
        raise ModelError(f"{where} has no GGUF file.")
    choices = ", ".join(matching if wanted and matching else map(type_of, names))
    problem = "has several GGUF files" if matching else f"has no {wanted} file"
    raise ModelError(f"{where} {problem}. Write it as {where}:TYPE, with one of {choices}.")


def choose_in_folder(folder: Path, wanted: str | None) -> Path:
    """Choose a file in a local folder. One in the folder itself comes before those in its subfolders."""
    names = models_in(folder)
    top_level = [name for name in names if "/" not in name]
    return folder / choose(str(folder), top_level if _matching(top_level, wanted) else names, wanted)


def choose_on_hub(repo: str, wanted: str, revision: str | None, *, download: bool) -> Path:
    """Choose a repository's file, and download only it. A mirror that cannot list files still gives one by its name."""
    for snapshot in Snapshot.local_copies(repo, revision):
        paths = (path for path in snapshot.folder.rglob("*") if path.exists())
        downloaded = {path.relative_to(snapshot.folder).as_posix() for path in paths}
        matching = _matching(models_among(downloaded), wanted)
        if len(matching) == 1 and downloaded.issuperset(shard_names(matching[0])):
            return snapshot.folder / matching[0]
    names = models_among([wanted] if wanted.lower().endswith(".gguf") else list_files(repo, revision))
    name = choose(repo, names, wanted)
    if not download:
        raise ModelError(f"A GGUF file holds its own config, so first run: latentserve pull {repo}:{wanted}")
    return Snapshot.with_files(repo, revision, shard_names(name)).folder / name


def _matching(names: list[str], wanted: str | None) -> list[str]:
    """Return the models of a type or a name. Unsloth's `UD-` variant of a type counts if the type itself is missing."""
    if not wanted:
        return names
    exact = [name for name in names if type_of(name) == wanted.upper() or name == shard_names(wanted)[0]]
    return exact or [name for name in names if type_of(name) == f"UD-{wanted.upper()}"]


def folder_for(path: Path, *, tokenizer: bool = True) -> Path:
    """Return the folder that stands for a file. Without `tokenizer`, an unreadable vocabulary is no error."""
    header = read_header(path.absolute())
    sources = (file for pattern in FOLDER_SOURCES for file in sorted(Path(__file__).parents[1].glob(pattern)))
    key = digest_of([header.paths, header.digest, tokenizer, *map(file_digest, sources)])
    folder = cache_folder() / "gguf" / key[:NAME_DIGITS]
    with entry_lock(folder):
        if not matches_manifest(folder) or not all(map(Path.exists, _links(folder, header))):
            _write_folder(folder, header, _implied_files(header, tokenizer))
    return folder


def first_shard(folder: Path) -> Path:
    """Return the file that a folder from `folder_for` stands for."""
    link = min(folder.glob("*.gguf"), default=None)
    if not link:
        raise ModelError(f"{folder / 'config.json'} is that of a GGUF file. Give the file itself.")
    return link.readlink() if link.is_symlink() else link


def open_folder(folder: Path, num_layers: int) -> tuple[list[Path], dict[str, StoredTensor]]:
    """Return the shards that a folder from `folder_for` links to, and their tensors under their published names."""
    header = read_header(first_shard(folder))
    if header.digest != Config.read(folder / "config.json").section("quantization_config").get("header"):
        raise ModelError(f"{header.paths[0]} changed while it was being loaded. Try again once it has been saved.")
    model = GgufModel(header)
    return header.paths, published_tensors(model, gguf_architecture(model), num_layers)


def folders() -> Iterator[tuple[Path, Path]]:
    """Yield the first shard and the folder, for each folder that `folder_for` has written."""
    links = list(cache_folder().glob(f"gguf/{'[0-9a-f]' * NAME_DIGITS}/00000.gguf"))
    return ((link.readlink(), link.parent) for link in links if link.is_symlink())


def _implied_files(header: Header, with_tokenizer: bool) -> dict[str, str]:
    """Return the text of each file that a header stands for, by its name."""
    model = GgufModel(header)
    config = to_config(model, gguf_architecture(model))
    for info in model.tensors.values():
        check_readable(info)
    vocabulary = Vocabulary(header.metadata, config["vocab_size"])
    sampling = {name: header.metadata.get(f"general.sampling.{key}") for key, name in SAMPLING_NAMES.items()}
    sampling["suppress_tokens"] = header.metadata.get("tokenizer.ggml.suppress_tokens")
    files = {
        "config.json": json.dumps(config | {"eos_token_id": vocabulary.end_tokens()}, indent=2),
        "generation_config.json": json.dumps(sampling, indent=2),
        "tokenizer_config.json": json.dumps(vocabulary.config(), indent=2),
    }
    if with_tokenizer:
        try:
            files["tokenizer.json"] = vocabulary.tokenizer().to_str()
        except ModelError as error:
            raise ModelError(f"{error} Name the model that it was made from in --tokenizer.") from error
    return files


def _links(folder: Path, header: Header) -> list[Path]:
    return [folder / f"{index:05}.gguf" for index in range(len(header.paths))]


def _write_folder(folder: Path, header: Header, files: dict[str, str]) -> None:
    """Write the folder whole or not at all, and remove those whose GGUF file is gone."""
    try:
        for shard, other_folder in folders():
            if not shard.exists():
                shutil.rmtree(other_folder, ignore_errors=True)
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
