"""From what the user names, a folder or a hub id, to a folder that the decoder can load."""

import fcntl
import hashlib
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from latentserve.kernels.cache_folder import cache_folder
from latentserve.model.config import ModelError
from latentserve.model.convert import PARTIAL, convert
from latentserve.model.hub import fetch, is_llama, local_folder

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def prepare(model: str, *, weights: bool = True) -> Path:
    """Download and convert what is not here yet. Without `weights`, the folder may hold no weights."""
    local = local_folder(model)
    if local and not is_llama(local):
        return local
    home = cache_folder() / "converted" / (_fingerprint(local) if local else model.replace("/", "--"))
    if (home / "model").is_dir():
        return home / "model"
    out = home / ("model" if weights else "config")
    if out.is_dir():
        return out
    source = fetch(model, weights=weights)
    if not is_llama(source):
        return source
    with _locked(home):
        if not out.is_dir():
            for abandoned in home.glob(f"*{PARTIAL}"):
                shutil.rmtree(abandoned, ignore_errors=True)
            convert(str(source), out, weights=weights)
            print(f"Saved the converted model in {out}", file=sys.stderr)
    return out


def _fingerprint(folder: Path) -> str:
    """A name that changes when the folder's files do, so that a retrained model is converted again."""
    folder = folder.resolve()
    files = (path for path in folder.iterdir() if path.suffix in (".json", ".jinja", ".safetensors") and path.exists())
    stamps = sorted((str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files)
    return f"{folder.name}-{hashlib.sha256(repr(stamps).encode()).hexdigest()[:16]}"


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """One process at a time. The system frees the lock if its holder is killed."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
    except OSError as error:
        raise ModelError(
            f"Cannot write to {folder}: {error.strerror}. Set LATENTSERVE_CACHE_DIR to a writable folder."
        ) from error
