"""Which file is meant by a path, a folder, `OWNER/REPO:TYPE` or `OWNER/REPO:FILE.gguf`."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from latentserve.model.errors import ModelError
from latentserve.model.gguf.header import shard_names
from latentserve.model.loader.hub import Snapshot, listed_files

TYPE = re.compile(
    r"(?:.*?[-._])??((?:UD-)?(?:I?Q\d|TQ\d|B?F16|F32|FP16|MXFP4)\w*)(?:-\d{5}-of-\d{5})?\.gguf", re.IGNORECASE
)
NO_MODEL = re.compile(r"(.*[-._])?mmproj|imatrix|mtp-", re.IGNORECASE)  # begins the name of a file beside one


def models_among(names: Iterable[str]) -> list[str]:
    """Their first shards."""
    files = (name for name in names if name.lower().endswith(".gguf"))
    return sorted({shard_names(name)[0] for name in files if not NO_MODEL.match(PurePosixPath(name).name)})


def type_of(name: str) -> str:
    return found[1].upper() if (found := TYPE.fullmatch(PurePosixPath(name).name)) else name


def chosen(where: str, names: list[str], wanted: str | None) -> str:
    matching = _matching(names, wanted) if wanted else names
    if len(matching) == 1:
        return matching[0]
    if not names:
        raise ModelError(f"{where} has no GGUF file.")
    choices = ", ".join(matching if wanted and matching else map(type_of, names))
    problem = f"has no {wanted} file" if not matching else "has several GGUF files"
    raise ModelError(f"{where} {problem}. Write it as {where}:TYPE, with one of {choices}.")


def _matching(names: list[str], wanted: str) -> list[str]:
    exact = [name for name in names if type_of(name) == wanted.upper() or name == shard_names(wanted)[0]]
    return exact or [name for name in names if type_of(name) == f"UD-{wanted.upper()}"]


def models_in(folder: Path) -> list[str]:
    """The models in a folder and in its subfolders, where publishers keep a type that has several shards."""
    names = (path.relative_to(folder).as_posix() for path in (*folder.glob("*"), *folder.glob("*/*")))
    return models_among(name for name in names if not name.startswith("."))


def in_folder(folder: Path, wanted: str | None) -> Path:
    """A file in the folder itself comes before those in its subfolders."""
    names = models_in(folder)
    nearest = [name for name in names if "/" not in name]
    found = _matching(nearest, wanted) if wanted else nearest
    return folder / chosen(str(folder), nearest if found else names, wanted)


def from_hub(repo: str, wanted: str, revision: str | None, *, download: bool) -> Path:
    """That type's file alone is downloaded. A mirror that cannot list files still gives one by its name."""
    for copy in Snapshot.copies(repo, revision):
        here = {path.relative_to(copy.folder).as_posix() for path in copy.folder.rglob("*") if path.exists()}
        matching = _matching(models_among(here), wanted)
        if len(matching) == 1 and here.issuperset(shard_names(matching[0])):
            return copy.folder / matching[0]
    names = models_among([wanted] if wanted.lower().endswith(".gguf") else listed_files(repo, revision))
    name = chosen(repo, names, wanted)
    if not download:
        raise ModelError(f"A GGUF file holds its own config, so first run: latentserve pull {repo}:{wanted}")
    return Snapshot.with_files(repo, revision, shard_names(name)).folder / name
