"""Finding the `mmproj` files that may hold a GGUF model's vision tower: beside it, on the hub, or by their name."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath

from latentserve.model.errors import ModelError
from latentserve.model.loader.gguf import type_of
from latentserve.model.loader.hub import Snapshot, absent_files_folder, list_files

MMPROJ_NAME = re.compile(r"(.*[-._])?mmproj.*\.gguf", re.IGNORECASE)
PREFERRED_TYPES = ("BF16", "F16", "FP16", "F32", "Q8_0")
# The words of a file's name that do not say which model it is of.
OTHER_WORDS = re.compile(r"(?<![a-z\d])(mmproj|model|gguf|b?f16|fp16|f32|i?q\d\w*)(?![a-z\d])")


def mmprojs_beside(model: str, revision: str | None, file: Path, *, download: bool) -> list[Path]:
    """Return the files that may go with the GGUF `file` that `model` means, the likeliest first."""
    if snapshot := _snapshot_of(model, revision, file):
        return _on_hub(snapshot, file, download)
    folders = [file.parent]
    for given in (model, model.rpartition(":")[0]):  # a type that has several shards is in a subfolder
        if given and Path(os.path.expanduser(given)).absolute() == file.parent.parent:
            folders.append(file.parent.parent)
    paths = [path for folder in folders for path in folder.glob("*") if MMPROJ_NAME.fullmatch(path.name)]
    # A folder may hold many models, and another's tower could fit this one's shapes.
    of_this_model = [str(path) for path in paths if _model_name(path.name) in _model_name(file.name)]
    return list(map(Path, _likeliest_first(of_this_model, file)))


def named_mmproj(name: str, model: str, revision: str | None, file: Path, *, download: bool) -> Path:
    """Return the file that `--mmproj` means: a path, or a name beside the model's file or in its repository."""
    snapshot = _snapshot_of(model, revision, file)
    for path in (Path(os.path.expanduser(name)), (snapshot.folder if snapshot else file.parent) / name):
        if path.is_file():
            return path
    if snapshot and MMPROJ_NAME.fullmatch(name) and PurePosixPath(name).name == name:
        if download:
            return Snapshot.with_files(snapshot.repo, snapshot.commit, [name]).folder / name
        raise ModelError(f"An mmproj file holds its own config, so first run: latentserve pull {model} --mmproj {name}")
    raise ModelError(f"--mmproj is {name}, which is no file. Give its path, or its name in the model's repository.")


def _snapshot_of(model: str, revision: str | None, file: Path) -> Snapshot | None:
    """Return the snapshot that holds the file, if the model was named as OWNER/REPO:TYPE."""
    repo = model.rpartition(":")[0]
    copies = Snapshot.local_copies(repo, revision) if repo else ()
    return next((snapshot for snapshot in copies if file.is_relative_to(snapshot.folder.absolute())), None)


def _on_hub(snapshot: Snapshot, file: Path, download: bool) -> list[Path]:
    """Return the repository's file, if it has one. The hub is asked only until the answer is known."""
    names = _likeliest_first((path.name for path in snapshot.folder.glob("*") if path.exists()), file)
    has_none = absent_files_folder(snapshot.commit) / "mmproj"
    if download and not names and not has_none.exists():
        names = _likeliest_first(list_files(snapshot.repo, snapshot.commit), file)
        if names:
            snapshot = Snapshot.with_files(snapshot.repo, snapshot.commit, names[:1])
        else:
            with suppress(OSError):  # with a read-only cache, the next start asks again
                has_none.parent.mkdir(parents=True, exist_ok=True)
                has_none.touch()
    paths = [snapshot.folder / name for name in names[:1]]
    if download:
        snapshot.repair(paths)
    return paths


def _likeliest_first(names: Iterable[str], file: Path) -> list[str]:
    """Order the `mmproj` files among these: by how much of the model's name each has, and then by its type."""

    def rank(name: str) -> tuple[int, int, str]:
        model_name = _model_name(name)
        shared = len(model_name) if model_name in _model_name(file.name) else -1
        kind = type_of(name.replace(".mmproj", ""))
        return -shared, PREFERRED_TYPES.index(kind) if kind in PREFERRED_TYPES else len(PREFERRED_TYPES), name

    return sorted((name for name in names if MMPROJ_NAME.fullmatch(PurePosixPath(name).name)), key=rank)


def _model_name(file_name: str) -> str:
    """Return the letters and digits by which a file's name says which model it is of. There may be none."""
    return re.sub(r"[\W_]", "", OTHER_WORDS.sub("", PurePosixPath(file_name).name.lower()))
