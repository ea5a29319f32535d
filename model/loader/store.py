"""Listing and removing what is on disk for each model: its download, and what was derived from it."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import constants

from latentserve.kernels.staging import PARTIAL
from latentserve.model.errors import ModelError
from latentserve.model.families.registry import read_model_spec
from latentserve.model.gguf.header import shard_names
from latentserve.model.loader import gguf
from latentserve.model.loader.gguf import folders
from latentserve.model.loader.hub import absent_files_folder, blob_of, own_downloads
from latentserve.model.loader.names import DEFAULT_MODEL, DEFAULT_SOURCE
from latentserve.model.loader.prepare import COMMIT, LOCK, conversions
from latentserve.model.quantization.archive import archives

DOWNLOAD = "download"  # this and the next are kinds of entry
SHARED = "download in the hub's shared cache"
CONVERSION_FILES = ("model", "config", f"model{COMMIT}", f"config{COMMIT}", f"*{PARTIAL}", LOCK)


class Entry(NamedTuple):
    """Files that latentserve wrote for one model. They are listed and removed together."""

    model: str  # a hub id, the default model's name, or the path of a user's model
    kind: str
    paths: list[Path]
    model_dir: Path | None = None  # the model's folder in the cache, which is removed once it is empty
    made_from: Path | None = None  # the checkpoint or GGUF file, for files that were derived from one

    @property
    def bytes(self) -> int:
        files = {file for path in self.paths for file in (path, *path.rglob("*")) if file.is_file()}
        return sum(file.lstat().st_size for file in files)

    @property
    def gguf_types(self) -> list[str]:
        """The types, such as Q8_0, of the GGUF files in a download."""
        return sorted(set(map(gguf.type_of, _gguf_files(self))))

    def remove(self) -> None:
        try:
            for path in self.paths:
                if path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path)
                else:
                    path.unlink(missing_ok=True)
        except OSError as error:
            raise ModelError(f"Cannot remove {error.filename}: {error.strerror}.") from error
        if self.model_dir:
            with suppress(OSError):
                self.model_dir.rmdir()


def entries() -> list[Entry]:
    """Return all that is stored. Of the hub's shared cache, only the models that can be served are included."""
    found = list(_downloads(own_downloads(), DOWNLOAD))
    if (shared := Path(constants.HF_HUB_CACHE)).resolve() != own_downloads().resolve():
        found += filter(_can_be_served, _downloads(shared, SHARED))
    found += _conversions()
    model_by_dir = {entry.model_dir.resolve(): entry.model for entry in found if entry.model_dir}
    derived = [(shard, "config and tokenizer", [folder]) for shard, folder in folders()]
    derived += [(source, "int4", paths) for source, paths in archives()]
    for source, kind, paths in derived:
        source = source.resolve()
        model = next((model_by_dir[parent] for parent in source.parents if parent in model_by_dir), str(source))
        found.append(Entry(model, kind, paths, made_from=source))
    return sorted(found, key=lambda entry: entry.model)


def entries_for(model: str) -> list[Entry]:
    """Return what is stored for one model, under any name by which it can be served."""
    stored = entries()
    names = model.removesuffix("/"), str(Path(model).expanduser().resolve())
    if named := [entry for entry in stored if entry.model in names]:
        return named
    where, _, wanted = model.rpartition(":")
    if not where or not wanted:
        return []
    if (folder := Path(where).expanduser()).is_dir():
        return entries_for(str(gguf.choose_in_folder(folder, wanted)))
    found = []
    for download in (entry for entry in stored if entry.model == where):
        if paths := _paths_of_type(download, wanted):
            found.append(Entry(model, download.kind, paths))
            targets = {path.resolve() for path in paths}
            found += (entry._replace(model=model) for entry in stored if entry.made_from in targets)
    return found


def _downloads(cache: Path, kind: str) -> Iterator[Entry]:
    for model_dir in cache.glob("models--*"):
        if (model_dir / "snapshots").is_dir() or (model_dir / "blobs").is_dir():
            markers = [absent_files_folder(snapshot.name) for snapshot in model_dir.glob("snapshots/*")]
            yield Entry(_hub_id(model_dir.name.removeprefix("models--")), kind, [model_dir, *markers], model_dir)


def _conversions() -> Iterator[Entry]:
    """Yield the conversions that latentserve wrote. Users keep folders of their own beside them, and within them."""
    for model_dir in conversions().glob("*--*"):
        source = _hub_id(model_dir.name.partition("@")[0])
        paths = [path for pattern in CONVERSION_FILES for path in model_dir.glob(pattern)]
        if paths and (source == DEFAULT_SOURCE or (model_dir / LOCK).is_file()):
            yield Entry(DEFAULT_MODEL if source == DEFAULT_SOURCE else source, "conversion", paths, model_dir)


def _paths_of_type(download: Entry, wanted: str) -> list[Path]:
    """Return the links and blobs of one GGUF type in a download. A blob that another file shares is left out."""
    try:
        name = gguf.choose(download.model, _gguf_files(download), wanted)
    except ModelError:
        return []
    links = {snapshot / shard for snapshot in _snapshots(download) for shard in shard_names(name)}
    others = {path for snapshot in _snapshots(download) for path in snapshot.rglob("*") if not path.is_dir()} - links
    if not others:
        return [*download.paths, *links]
    blobs = set(map(blob_of, links)) - set(map(blob_of, others))
    return [*links, *filter(None, blobs)]


def _snapshots(entry: Entry) -> list[Path]:
    return list(entry.model_dir.glob("snapshots/*")) if entry.model_dir else []


def _gguf_files(entry: Entry) -> list[str]:
    names = (path.relative_to(snapshot).as_posix() for snapshot in _snapshots(entry) for path in snapshot.rglob("*"))
    return gguf.models_among(names)


def _hub_id(folder_name: str) -> str:
    return folder_name.replace("--", "/")


def _can_be_served(download: Entry) -> bool:
    for snapshot in _snapshots(download):
        with suppress(ModelError):
            return bool(read_model_spec(snapshot))
    return bool(download.gguf_types)
