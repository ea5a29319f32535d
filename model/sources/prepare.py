"""Which folder a model is served from: its own or, for the default model, its conversion to MLA in the cache."""

import logging
import shutil
from pathlib import Path

from filelock import FileLock

from latentserve.kernels.cache_folder import cache_folder
from latentserve.kernels.staging import PARTIAL
from latentserve.model.conversion.convert import convert, copy_side_files
from latentserve.model.fields import ModelError
from latentserve.model.sources.fetch import Vet, fetch, local_folder
from latentserve.model.sources.hub import HubError
from latentserve.model.sources.weight_files import WEIGHTS_FILE, Files, is_damaged, weight_files

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
USUAL_FILES = ("generation_config.json", "tokenizer_config.json", "tokenizer.json")
COMMIT = ".commit"  # ends the name of a file beside a conversion, which holds its source's commit

logger = logging.getLogger("latentserve")


def prepare(
    model: str,
    revision: str | None = None,
    *,
    weights: bool = True,
    tokenizer: bool = True,
    vet: Vet = lambda _: None,
    files: Files = weight_files,
) -> Path:
    """Download and convert what is not here yet. Without `weights`, the folder may hold no weights."""
    if model != DEFAULT_MODEL or local_folder(model, revision):
        return fetch(model, revision, weights=weights, tokenizer=tokenizer, vet=vet, files=files)
    home = conversions() / model.replace("/", "--")
    candidates = [] if revision else [home / "model"] if weights else [home / "model", home / "config"]
    kept = next(filter(_is_sound, candidates), None)
    lacking = [name for name in USUAL_FILES if kept and not (kept / name).exists()]
    if not kept or lacking:
        try:
            source = fetch(model, revision, weights=weights and not kept, vet=vet)
        except HubError as error:
            if not kept:
                damaged = "".join(f"The conversion in {path} is damaged. " for path in candidates if path.exists())
                raise HubError(f"{damaged}{error}") from error
            logger.warning("The conversion in %s lacks %s. %s", kept, ", ".join(lacking), error)
        else:
            home = home.with_name(f"{home.name}@{source.name}") if revision else home
            return _converted(source, kept or home / ("model" if weights else "config"))
    vet(kept)
    return kept


def conversions() -> Path:
    return cache_folder() / "converted"


def commit_of(folder: Path) -> str | None:
    """On the hub, of a folder that `prepare` gave, if that is known."""
    if folder.parent.name == "snapshots":
        return folder.name
    noted = folder.is_relative_to(conversions()) and folder.with_suffix(COMMIT).exists()
    return folder.with_suffix(COMMIT).read_text() if noted else None


def _is_sound(conversion: Path) -> bool:
    needed = [conversion / "config.json", *([conversion / WEIGHTS_FILE] if conversion.name == "model" else [])]
    return all(path.exists() and not is_damaged(path) for path in {*needed, *conversion.glob("*.json")})


def _converted(source: Path, out: Path) -> Path:
    try:
        with FileLock(out.parent / "lock"):
            if _is_sound(out):
                copy_side_files(source, out)
                return out
            for useless in (out, *out.parent.glob(f"*{PARTIAL}")):
                shutil.rmtree(useless, ignore_errors=True)
            convert(str(source), out, weights=out.name == "model")
            out.with_suffix(COMMIT).write_text(source.name)
    except OSError as error:
        advice = "Set LATENTSERVE_CACHE_DIR to a writable folder."
        raise ModelError(f"Cannot write to {out.parent}: {error.strerror}. {advice}") from error
    logger.info("Saved the converted model in %s", out)
    return out
