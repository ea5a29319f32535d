"""Downloading from the Hugging Face hub: all of a model's files from one commit, each asked for only once, and checked.

The hub's cache keeps each file as a link to a blob, which is named by the file's ETag. That is the SHA-256 of a large
file, and git's SHA-1 of a small one, so a damaged download can be found without the network.
"""

import hashlib
import logging
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import tqdm

from latentserve.kernels.cache_folder import cache_folder
from latentserve.kernels.progress import PROGRESS, progress_task
from latentserve.model.digest import SHA256_DIGITS, file_digest
from latentserve.model.errors import ModelError
from latentserve.model.loader.names import HOW_TO_NAME
from latentserve.model.weights.files import ENTRY_FILES, FileSelector, is_damaged, weight_files

RETRIED_STATUSES = (408, 429, 500, 502, 503, 504)
REPAIR_ATTEMPTS = 2
SHA1_DIGITS = 40
SMALL_FILES = (".json", ".jinja", ".model")  # the suffixes of configs, templates and vocabularies

logger = logging.getLogger("latentserve")

_may_download = ContextVar("may_download", default=True)


class HubError(ModelError):
    """The hub did not answer, or refused."""


@contextmanager
def no_downloads() -> Iterator[None]:
    """Within the block, whatever would ask the hub raises `HubError`. Other threads are not affected."""
    token = _may_download.set(False)
    try:
        yield
    finally:
        _may_download.reset(token)


@dataclass(frozen=True)
class Snapshot:
    """One commit of a repository, in a hub cache. Files are asked for by name, as some mirrors cannot list them."""

    repo: str
    folder: Path

    @classmethod
    def cached(cls, repo: str, revision: str | None, anchor: str) -> list["Snapshot"]:
        """Return the local copies that have the file `anchor`: ours first, and then the standard cache's."""
        caches = dict.fromkeys([_download_cache(), Path(constants.HF_HUB_CACHE)])
        try:
            found = [huggingface_hub.try_to_load_from_cache(repo, anchor, cache, revision) for cache in caches]
        except errors.HFValidationError as error:
            raise ModelError(f"{repo!r} is not a folder, a GGUF file or a hub id: {error}") from error
        return [cls(repo, Path(path).parent) for path in found if isinstance(path, str)]

    @classmethod
    def local_copies(cls, repo: str, revision: str | None) -> Iterator["Snapshot"]:
        """Yield the local copies of a revision, whatever files they have."""
        revision = revision or "main"
        for cache in dict.fromkeys([_download_cache(), Path(constants.HF_HUB_CACHE)]):
            model_dir = cache / f"models--{repo.replace('/', '--')}"
            ref = model_dir / "refs" / revision
            folder = model_dir / "snapshots" / (ref.read_text() if ref.is_file() else revision)
            if folder.is_dir():
                yield cls(repo, folder)

    @classmethod
    def with_files(cls, repo: str, revision: str | None, names: list[str]) -> "Snapshot":
        """Download these large files. The first resolves the revision."""
        sizes = [_remote_size(repo, name, revision) for name in names]
        if None in sizes:
            raise ModelError(f"{repo} lacks {names[sizes.index(None)]}.")
        _check_room(repo, sum(filter(None, sizes)), _download_cache())
        first = _download(repo, names[0], revision, _download_cache())
        snapshot = cls(repo, first.parents[names[0].count("/")])
        for name in names[1:]:
            snapshot.get(name)
        return snapshot

    @classmethod
    def begin(cls, repo: str, revision: str | None, anchor: str) -> "Snapshot | None":
        """Resolve the revision by downloading the file `anchor`. Returns None if there is no such file."""
        if _remote_size(repo, anchor, revision) is None:
            return None
        return cls(repo, _download(repo, anchor, revision, _download_cache()).parent)

    @property
    def commit(self) -> str:
        return self.folder.name

    @property
    def cache(self) -> Path:
        """The hub cache that the snapshot is in, as CACHE/models--OWNER--NAME/snapshots/COMMIT."""
        return self.folder.parents[2]

    def has_weights(self, files: FileSelector = weight_files) -> bool:
        return all(path.exists() for path in files(self.folder))

    def repair(self, paths: Iterable[Path]) -> None:
        """Download again those of the snapshot's `paths` that are here and damaged."""
        for path in filter(self._is_damaged, filter(Path.exists, paths)):
            logger.warning("%s is damaged, so it is downloaded again.", path)
            name = path.relative_to(self.folder).as_posix()
            for _ in range(REPAIR_ATTEMPTS):
                previous = file_digest(path)
                try:
                    _remote_size(self.repo, name, self.commit)  # for its clearer errors
                    _download(self.repo, name, self.commit, self.cache, again=True)
                except HubError as error:
                    raise HubError(f"{path} is damaged. {error}") from error
                if not _differs_from_etag(path):
                    break
                if file_digest(path) == previous:
                    logger.warning("Two downloads of %s agree, so it is used, though its ETag is not its digest.", name)
                    _accept_content(path)
                    break
            else:
                raise HubError(f"Each download of {name} of {self.repo} differs. Check the network and the disk.")

    def repair_small_files(self) -> None:
        """Download again any config, tokenizer or template that is damaged."""
        self.repair([path for path in self.folder.rglob("*") if path.suffix in SMALL_FILES])

    def _is_damaged(self, path: Path) -> bool:
        if path.suffix not in SMALL_FILES:
            with progress_task(f"Checking {path.name}"):
                return _differs_from_etag(path) or (path.suffix != ".gguf" and is_damaged(path))
        if _blob_with_etag(path):
            if not _differs_from_etag(path):
                return False  # without parsing it, which is slow for a large tokenizer
            # People edit configs and templates in the shared cache, and a download would overwrite their work.
            if self.folder.is_relative_to(own_downloads()):
                return True
        return path.suffix == ".json" and is_damaged(path)

    def get(self, name: str) -> bool:
        """Download a file unless it is here, and return whether the commit has it."""
        if not (self.folder / name).exists() and _remote_size(self.repo, name, self.commit) is not None:
            _download(self.repo, name, self.commit, self.cache)
        return (self.folder / name).exists()

    def get_optional(self, names: Iterable[str]) -> None:
        """Download those of these files that the commit has. Without the hub, warn and go on with what is here."""
        names = list(names)
        try:
            for name in filter(self._is_unknown, names):
                # A mirror's 404 may be temporary, and the tokenizer matters too much to be marked absent for good.
                if not self.get(name) and name != "tokenizer.json":
                    with suppress(OSError):  # with a read-only cache, the next start asks again
                        self._absence_marker(name).parent.mkdir(parents=True, exist_ok=True)
                        self._absence_marker(name).touch()
        except HubError as error:
            lacking = ", ".join(filter(self._is_unknown, names))
            logger.warning("The copy in %s may be incomplete, as it lacks %s. %s", self.folder, lacking, error)

    def get_weights(self, files: FileSelector) -> None:
        """Download the one file of weights or, if there is an index, the missing shards among `files`."""
        for name in ENTRY_FILES:
            if name.endswith(".json"):
                if self.get(name):
                    return self._get_large([path.name for path in files(self.folder) if not path.exists()])
            elif _remote_size(self.repo, name, self.commit) is not None:
                return self._get_large([name])
        raise ModelError(f"{self.repo} has no weights: none of {', '.join(ENTRY_FILES)}.")

    def _get_large(self, names: list[str]) -> None:
        size = sum(_remote_size(self.repo, name, self.commit) or 0 for name in names)
        _check_room(self.repo, size, self.cache)
        for name in names:
            if not self.get(name):
                raise ModelError(f"{self.repo} lacks {name}, which its index lists.")

    def _absence_marker(self, name: str) -> Path:
        return absent_files_folder(self.commit) / name

    def _is_unknown(self, name: str) -> bool:
        """Return whether a file is neither here nor known to be absent from the commit."""
        hub_client_marker = self.folder.parents[1] / ".no_exist" / self.commit / name
        return not any(path.exists() for path in (self.folder / name, self._absence_marker(name), hub_client_marker))


def list_files(repo: str, revision: str | None) -> list[str]:
    with _explaining_errors(repo, "the list of files", revision):
        return huggingface_hub.HfApi().list_repo_files(repo, revision=revision)


def _check_room(repo: str, size: int, cache: Path) -> None:
    nearest_existing = next(filter(Path.exists, (cache, *cache.parents)))
    free = shutil.disk_usage(nearest_existing).free
    if size > free:
        room = f"{size / 1e9:.1f} GB, and {cache} has {free / 1e9:.1f} GB free"
        raise ModelError(f"The weights of {repo} take {room}. Make room, or set {_downloads_variable()}.")
    logger.info("Downloading %s (%.1f GB) to %s", repo, size / 1e9, cache)


def absent_files_folder(commit: str) -> Path:
    """Return the folder in which an empty file marks each file that a commit lacks."""
    return cache_folder() / "absent" / commit


def own_downloads() -> Path:
    """Return our own hub cache, which is used unless HF_HUB_CACHE or HF_HOME names another."""
    return cache_folder() / "downloads"


def _downloads_variable() -> str:
    """Return the environment variable that decides where downloads go."""
    return next(filter(os.environ.get, ("HF_HUB_CACHE", "HF_HOME")), "LATENTSERVE_CACHE_DIR")


def _download_cache() -> Path:
    return Path(constants.HF_HUB_CACHE) if _downloads_variable().startswith("HF") else own_downloads()


def _remote_size(repo: str, name: str, revision: str | None) -> int | None:
    """Return a file's size on the hub, or None if there is no such file.

    Unlike a download, this fails with the real cause, and at once if there is no network.
    """
    with _explaining_errors(repo, name, revision):
        url = huggingface_hub.hf_hub_url(repo, name, revision=revision)
        ask = partial(huggingface_hub.get_hf_file_metadata, url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        try:
            try:
                return ask().size or 0
            except errors.HfHubHTTPError as error:
                if error.response.status_code not in RETRIED_STATUSES:
                    raise
                return ask(retry_on_errors=True).size or 0
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
            raise
        except errors.HfHubHTTPError as error:
            if error.response.status_code == 404:
                return None
            raise


class _ProgressBar(tqdm):
    """Shows the progress that the hub's client reports in our own display."""

    def __init__(self, label: str, *, total: int | None = None, initial: int = 0, **_: object) -> None:
        super().__init__(disable=True)
        self.task = PROGRESS.add_task(label, total=total, completed=initial)

    def update(self, n: float | None = 1) -> None:
        PROGRESS.advance(self.task, n or 0)

    def close(self) -> None:
        if self.task in PROGRESS.task_ids:
            PROGRESS.remove_task(self.task)


def _download(repo: str, name: str, revision: str | None, cache: Path, *, again: bool = False) -> Path:
    if not os.environ.get("HF_HOME"):  # the hub's transfer library keeps files of its own
        os.environ.setdefault("HF_XET_CACHE", str(cache_folder() / "xet"))
    with _explaining_errors(repo, name, revision):
        bar: Any = partial(_ProgressBar, f"Downloading {name}")
        download = partial(huggingface_hub.hf_hub_download, revision=revision, cache_dir=cache, tqdm_class=bar)
        return Path(download(repo, name, force_download=again))


@contextmanager
def _explaining_errors(repo: str, name: str, revision: str | None) -> Iterator[None]:
    if not _may_download.get():
        raise HubError(f"A server downloads nothing for a request, and needs {name} of {repo}. Run latentserve pull.")
    try:
        yield
    except Exception as error:  # the hub's versions use different HTTP libraries, whose errors share no other base
        raise HubError(f"Cannot get {name} of {repo}: {_explain(error, repo, revision)}") from error


def _explain(error: Exception, repo: str, revision: str | None) -> str:
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set. Unset it for one start, or give the folder of a checkpoint."
    if isinstance(error, errors.GatedRepoError):
        return "it is gated. Accept its terms on its page, and set HF_TOKEN."
    if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403) and "/" not in repo:
        return f"it is not a folder here, and a hub id has an owner. {HOW_TO_NAME}"
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"it is not a folder here, or an open model on the hub. A private one needs HF_TOKEN. {HOW_TO_NAME}"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"it has no branch, tag or commit {revision!r}. Check --revision."
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        advice = (
            "Check HF_TOKEN, and that any mirror or proxy allows the model" if status in (401, 403) else "Try later"
        )
        return f"the hub answered with status {status}. {advice}."
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}. Make it writable, with room, or set {_downloads_variable()}."
    message = " ".join(str(error).split())[:200]
    return f"{message}. Check the network and the disk, and connect once to download it, or give a checkpoint's folder."


def blob_of(path: Path) -> Path | None:
    """Return the blob that a snapshot's file links to, or None if the file is not such a link."""
    target = path.resolve()
    return target if path.is_symlink() and target.parent.name == "blobs" else None


def _blob_with_etag(path: Path) -> Path | None:
    """Return the blob behind a snapshot's file, if its name is a digest."""
    blob = blob_of(path)
    return blob if blob and len(blob.name) in (SHA1_DIGITS, SHA256_DIGITS) else None


def _differs_from_etag(path: Path) -> bool:
    """Return whether a snapshot's file has other content than the hub gave for it."""
    blob = _blob_with_etag(path)
    if blob is None:
        return False
    with suppress(OSError):
        return _accepted_digest_file(blob).read_text() != file_digest(blob)
    return blob.name != (_git_digest(blob) if len(blob.name) == SHA1_DIGITS else file_digest(blob))


def _accept_content(path: Path) -> None:
    """Take a file's present content as the right one, for a mirror whose ETags are not the hub's digests."""
    note = _accepted_digest_file(path.resolve())
    with suppress(OSError):  # with a read-only cache folder, the next start downloads it again
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(file_digest(path))


def _accepted_digest_file(blob: Path) -> Path:
    return cache_folder() / "digests" / f"etag-{blob.name}"


def _git_digest(path: Path) -> str:
    header = b"blob %d\0" % path.stat().st_size
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.sha1(header, usedforsecurity=False)).hexdigest()
