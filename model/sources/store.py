"""What is on disk for each model: its download, and what was derived from it."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import constants

from latentserve.model.families import describe
from latentserve.model.fields import ModelError
from latentserve.model.sources.gguf.folder import folders
from latentserve.model.sources.hub import absences, own_downloads
from latentserve.model.sources.prepare import conversions
from latentserve.model.weights.archive import archives

DOWNLOAD, SHARED = "download", "download in the hub's shared cache"


class Entry(NamedTuple):
    model: str  # a hub id, or a folder of the user's
    kind: str
    paths: list[Path]  # the first holds the weights, and the others only notes

    @property
    def bytes(self) -> int:
        return sum(own.lstat().st_size for path in self.paths for own in (path, *path.rglob("*")) if own.is_file())

    def remove(self) -> None:
        try:
            for path in self.paths:
                if path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path)
                else:
                    path.unlink(missing_ok=True)
        except OSError as error:
            raise ModelError(f"Cannot remove {error.filename}: {error.strerror}.") from error


def entries() -> list[Entry]:
    """Of the shared cache, only the models that can be served."""
    found = list(_downloads(own_downloads(), DOWNLOAD))
    if (shared := Path(constants.HF_HUB_CACHE)).resolve() != own_downloads().resolve():
        found += (entry for entry in _downloads(shared, SHARED) if _can_be_served(entry.paths[0]))
    found += (Entry(_hub_id(home.name.partition("@")[0]), "conversion", [home]) for home in conversions().glob("*"))
    derived = [(shard, "config and tokenizer", [folder]) for shard, folder in folders()]
    for source, kind, paths in derived + [(source, "int4", paths) for source, paths in archives()]:
        owners = (entry.model for entry in found if source.resolve().is_relative_to(entry.paths[0].resolve()))
        found.append(Entry(next(owners, str(source.resolve())), kind, paths))
    return sorted(found, key=lambda entry: entry.model)


def _downloads(cache: Path, kind: str) -> Iterator[Entry]:
    for home in cache.glob("models--*"):
        notes = [absences(snapshot.name) for snapshot in home.glob("snapshots/*")]
        yield Entry(_hub_id(home.name.removeprefix("models--")), kind, [home, *notes])


def _hub_id(folder_name: str) -> str:
    return folder_name.replace("--", "/")


def _can_be_served(home: Path) -> bool:
    for snapshot in home.glob("snapshots/*"):
        with suppress(ModelError):
            return bool(describe(snapshot))
    return any(home.glob("snapshots/**/*.gguf"))
