"""Preparing the folder that a model is served from: its own or, for the default model, its conversion to MLA."""

import logging
import re
import shutil
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from latentserve.kernels.cache_folder import cache_folder
from latentserve.kernels.staging import PARTIAL
from latentserve.model.digest import file_digest
from latentserve.model.errors import ModelError
from latentserve.model.loader.convert import convert, copy_side_files
from latentserve.model.loader.fetch import ConfigCheck, fetch, fetch_tokenizer, local_folder
from latentserve.model.loader.hub import HubError
from latentserve.model.loader.manifest import MANIFEST, matches_manifest, write_manifest
from latentserve.model.loader.names import DEFAULT_MODEL, DEFAULT_SOURCE
from latentserve.model.weights.files import WEIGHTS_FILE, FileSelector, is_damaged, weight_files

# The files other than the config and the weights that a whole conversion has.
EXPECTED_SIDE_FILES = ("generation_config.json", "tokenizer_config.json", "tokenizer.json")
COMMIT = ".commit"  # ends the name of a file beside a conversion, which holds its source's commit
LOCK = "lock"  # the file beside a conversion that its writer locks

# Releases up to 0.3 wrote no manifest. By the source's commit, this is the SHA-256 of the weights that they wrote.
RELEASED_WEIGHTS = {
    "12fd25f77366fa6b3b4b768ec3050bf629380bac": "8570cdf9fbbda4aa825599256d6a3e9a9eb9eb0adccb2cad520fa6a5fee12ded"
}

logger = logging.getLogger("latentserve")


def is_default(model: str | None) -> bool:
    """Return whether `model` means the default model. A user's folder of the same name wins, if it was named."""
    return model is None or (model == DEFAULT_MODEL and not local_folder(model))


def source_of(model: str | None) -> str:
    """Return the name under which transformers finds the model as it was published."""
    return DEFAULT_SOURCE if model is None or is_default(model) else model


def prepare(
    model: str | None,
    revision: str | None = None,
    *,
    weights: bool = True,
    tokenizer: bool = True,
    check_config: ConfigCheck = lambda _: None,
    files: FileSelector = weight_files,
) -> Path:
    """Download and convert what is not here yet. Without `weights`, the folder may hold no weights."""
    if not is_default(model):
        return fetch(
            source_of(model), revision, weights=weights, tokenizer=tokenizer, check_config=check_config, files=files
        )
    model_dir = conversions() / DEFAULT_SOURCE.replace("/", "--")
    # A conversion is in `model`, or in `config` if it has no weights. With a revision, the hub must name the commit.
    folder_names = ("model",) if weights else ("model", "config")
    candidates = [] if revision else [model_dir / name for name in folder_names]
    existing = next(filter(_verify, candidates), None)
    missing = [name for name in EXPECTED_SIDE_FILES if existing and not (existing / name).exists()]
    if not existing or missing:
        try:
            source = fetch(DEFAULT_SOURCE, revision, weights=weights and not existing, check_config=check_config)
        except HubError as error:
            if not existing:
                damaged = "".join(f"The conversion in {path} is damaged. " for path in candidates if path.exists())
                raise HubError(f"{damaged}{error}") from error
            logger.warning("The conversion in %s lacks %s. %s", existing, ", ".join(missing), error)
        else:
            if revision:
                model_dir = model_dir.with_name(f"{model_dir.name}@{source.name}")
            return _convert_or_complete(source, existing or model_dir / ("model" if weights else "config"))
    check_config(existing)
    return existing


def prepare_tokenizer(name: str) -> Path:
    """Return the folder that holds the tokenizer which `--tokenizer` names."""
    return prepare(name, weights=False) if is_default(name) else fetch_tokenizer(name)


def conversions() -> Path:
    return cache_folder() / "converted"


def commit_of(folder: Path) -> str | None:
    """Return the hub's commit that a folder from `prepare` holds, if that is known."""
    if folder.parent.name == "snapshots" and re.fullmatch("[0-9a-f]{40}", folder.name):
        return folder.name
    commit_file = folder.with_suffix(COMMIT) if folder.is_relative_to(conversions()) else None
    return commit_file.read_text() if commit_file and commit_file.exists() else None


def _verify(conversion: Path) -> bool:
    """Return whether a conversion is here and undamaged. One that passes without a manifest is given one."""
    if (conversion / MANIFEST).exists():
        return matches_manifest(conversion)
    weights = [conversion / WEIGHTS_FILE] if conversion.name == "model" else []
    needed = {conversion / "config.json", *conversion.glob("*.json"), *weights}
    if any(not path.exists() or is_damaged(path) for path in needed):
        return False
    released = RELEASED_WEIGHTS.get(commit_of(conversion) or "")
    if released and any(file_digest(path) != released for path in weights):
        return False
    with suppress(OSError):  # the cache folder may be read-only
        write_manifest(conversion)
    return True


def _convert_or_complete(source: Path, out: Path) -> Path:
    """Convert `source` into `out` or, if an undamaged conversion is there, give it the side files that it lacks."""
    try:
        with FileLock(out.parent / LOCK):
            if _verify(out):
                copy_side_files(source, out)
                write_manifest(out)
                return out
            if out.exists():
                logger.warning("The conversion in %s is damaged, so it is made again.", out)
            for stale in (out, *out.parent.glob(f"*{PARTIAL}")):
                shutil.rmtree(stale, ignore_errors=True)
            convert(str(source), out, weights=out.name == "model")
            out.with_suffix(COMMIT).write_text(source.name)
            write_manifest(out)
    except OSError as error:
        advice = "Set LATENTSERVE_CACHE_DIR to a writable folder."
        raise ModelError(f"Cannot write to {out.parent}: {error.strerror}. {advice}") from error
    logger.info("Saved the converted model in %s", out)
    return out
