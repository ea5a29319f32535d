"""The settings of `serve`, from its flags and variables and from the TOML file of `--config`, which they beat."""

import difflib
import tomllib
from collections.abc import Collection
from dataclasses import Field as Option
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model

from latentserve.model.loader.names import DEFAULT_SOURCE
from latentserve.service.api.options import KeyOptions, ServedModels, ServerOptions
from latentserve.service.cli.flags import Flags, flag_fields
from latentserve.service.engine.options import OF_ONE_MODEL, OF_THE_PROCESS, EngineOptions

ENGINE_OPTIONS = {option.name: option for option in fields(EngineOptions)}
SERVER_OPTIONS = {option.name: option for option in flag_fields(ServerOptions)}
KEY_OPTIONS = {option.name: option for option in fields(KeyOptions)}
MODEL_OPTIONS = {name: option for name, option in ENGINE_OPTIONS.items() if name not in OF_THE_PROCESS}


def _table(name: str, options: dict[str, Option], **other_keys: Any) -> type[BaseModel]:
    """Declare a TOML table whose keys are a dataclass's fields, with their types and limits."""
    keys: dict[str, Any] = {}
    for key, option in options.items():
        limits = Field(ge=option.metadata.get("min"), le=option.metadata.get("max"))
        keys[key] = (Annotated[option.type, limits], option.default)
    return create_model(name, __config__=ConfigDict(extra="forbid", strict=True), **keys | other_keys)


ModelTable: Any = _table("ModelTable", MODEL_OPTIONS, model=(str, ...))
KeyTable: Any = _table("KeyTable", KEY_OPTIONS, key=(str, ...))
ConfigFile = _table(
    "ConfigFile", ENGINE_OPTIONS | SERVER_OPTIONS, models=(dict[str, ModelTable], {}), keys=(dict[str, KeyTable], {})
)
TABLES = {"models": ModelTable, "keys": KeyTable}
QUOTED_NAMES = {"models": '[models."qwen3-0.6b"]', "keys": '[keys."ada@example.com"]'}


def read_config(path: Path) -> Flags:
    """Return what a config file sets. `models` holds each `[models.NAME]` table, and `keys` each `[keys.NAME]`."""
    try:
        text = path.expanduser().read_text("utf-8-sig")  # Windows editors may start a file with a byte order mark
        return ConfigFile.model_validate(tomllib.loads(text)).model_dump(exclude_unset=True)
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not in UTF-8. Save it with that encoding.") from None
    except ValidationError as error:
        # A misspelt key is also a missing one, and says more. No value is quoted, as it may be an API key.
        problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        key = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            raise ValueError(f"{path} has the unknown key {key}. {_advice(problem['loc'])}") from None
        reason = "Input should be a table" if problem["type"] in ("model_type", "dict_type") else problem["msg"]
        raise ValueError(f"{path} has an error at {key}: {reason}.") from None
    except ValueError as error:
        raise ValueError(f"{path} is not TOML: {error}.") from error


def _advice(location: tuple[int | str, ...]) -> str:
    """Say what an unknown key should be."""
    *table, key = map(str, location)
    if table[:1] == ["keys"] and key == "api_key":
        return "Here it is spelt key."
    if table and key in ConfigFile.model_fields:
        return f"{key} is for the whole server, so it goes above the first table."
    known: Collection[str] = (TABLES[table[0]] if table else ConfigFile).model_fields
    (nearest,) = difflib.get_close_matches(key, known, n=1, cutoff=0)
    advice = f"The nearest known one is {nearest}."
    if table:
        advice += f" A name with a dot needs quotes, as in {QUOTED_NAMES[table[0]]}."
    return advice


def settings_for(flags: Flags, more_models: list[str], config: Path | None) -> tuple[ServedModels, ServerOptions]:
    """Combine the flags and variables that were given, the models after the first, and the config file."""
    top_level = read_config(config) if config else {}
    tables: dict[str, Flags] = top_level.pop("models", {})
    named_keys = {name: KeyOptions(**table) for name, table in top_level.pop("keys", {}).items()}
    combined = top_level | flags
    server = ServerOptions(**_only(combined, SERVER_OPTIONS), named_keys=named_keys)

    if "model" in flags:  # the command line chooses among the file's models, or names others
        names = [flags["model"], *more_models]
    else:
        names = [*_only(top_level, ["model"]).values(), *more_models, *tables]
    if not names:
        default = EngineOptions(**_only(combined, ENGINE_OPTIONS))
        for_pulled = EngineOptions(**_shared(_only(combined, ENGINE_OPTIONS))) if default.stages == 1 else None
        return ServedModels.of([(server.served_model_name or DEFAULT_SOURCE, default)], for_pulled), server

    models = []
    for index, name in enumerate(names):
        lowest, highest = (_only(layer, ENGINE_OPTIONS.keys() - {"model"}) for layer in (top_level, flags))
        if index:
            lowest, highest = _shared(lowest), _shared(highest)
        try:
            options = EngineOptions(**lowest | tables.get(name, {"model": name}) | highest)
        except ValueError as error:
            raise ValueError(f"For {name}: {error}" if len(names) > 1 else str(error)) from error
        models.append((name if index else server.served_model_name or name, options))
    return ServedModels.of(models), server


def _only(flags: Flags, names: Collection[str]) -> Flags:
    return {name: value for name, value in flags.items() if name in names}


def _shared(flags: Flags) -> Flags:
    """Leave out the flags that are for the first model alone."""
    return _only(flags, flags.keys() - OF_ONE_MODEL)
