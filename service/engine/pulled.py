"""The record of the models that `pull` has fetched, which are those that a bare `serve` offers.

Other programs fill the hub's shared cache too, so being in that cache does not make a model one to offer.
"""

import json
import logging
import os
from dataclasses import replace
from pathlib import Path

from latentserve.kernels.cache_folder import cache_folder
from latentserve.kernels.staging import staged
from latentserve.model.digest import digest_of
from latentserve.service.engine.options import EngineOptions

RECORDED_OPTIONS = ("model", "revision", "tokenizer", "mmproj", "language_model_only", "quantization")
MAY_BE_PATHS = ("model", "tokenizer", "mmproj")

logger = logging.getLogger("latentserve")


def record_pull(options: EngineOptions) -> None:
    """Record a model, with the flags that decided which of its files were fetched."""
    flags = {name: value for name in RECORDED_OPTIONS if (value := getattr(options, name))}
    flags |= {name: _absolute(flags[name]) for name in MAY_BE_PATHS if name in flags}
    record = _record_of(flags["model"])
    record.parent.mkdir(parents=True, exist_ok=True)
    with staged(record, durable=True) as staging:
        staging.write_text(json.dumps(flags))


def forget_pulls(model: str) -> list[str]:
    """Remove the record of a model or, given a repository, those of all its GGUF types. Returns their names."""
    name = _absolute(model).removesuffix("/")
    forgotten = [pulled for pulled in pulled_models(EngineOptions()) if f"{pulled}:".startswith(f"{name}:")]
    for pulled in forgotten:
        _record_of(pulled).unlink(missing_ok=True)
    return forgotten


def pulled_models(shared: EngineOptions) -> dict[str, EngineOptions]:
    """Return each pulled model's options, by its name. A flag that `shared` sets beats the one that `pull` had."""
    models = {}
    for record in _records().glob("*.json"):
        try:
            flags = json.loads(record.read_text())
            options = replace(shared, **{name: getattr(shared, name) or value for name, value in flags.items()})
        except (OSError, ValueError, TypeError, AttributeError) as error:
            logger.warning("%s cannot be read, so its model is not offered. Pull it again. %s", record, error)
        else:
            models[options.model_name] = options
    return dict(sorted(models.items()))


def _records() -> Path:
    return cache_folder() / "pulled"


def _record_of(model: str) -> Path:
    return _records() / f"{digest_of([model])[:32]}.json"


def _absolute(name: str) -> str:
    """Return a path, or a FOLDER:TYPE, as it reads from any working directory. A hub id is left as it is."""
    path = os.path.expanduser(name)
    is_local = os.path.exists(path) or os.path.isdir(path.rpartition(":")[0])
    return os.path.abspath(path) if is_local else name
