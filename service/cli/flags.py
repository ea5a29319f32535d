"""Command-line flags and `LATENTSERVE_` environment variables, made from the fields of dataclasses.

typer reads a command's flags from its function's signature. `command` wraps a function that takes dataclasses such as
`EngineOptions` in one whose signature has a parameter for each of their fields.
"""

import dataclasses
import functools
import inspect
import os
import sys
from collections.abc import Callable
from typing import Annotated, Any, get_args

import typer

Command = Callable[..., None]
Flags = dict[str, Any]  # by the names of their fields


def command(function: Command | None = None, *, positional: str = "") -> Any:
    """Spread each dataclass parameter into flags, and report a `ValueError` as one line with exit status 1.

    `positional` names a field that is a positional argument as well as a flag. A parameter of the type
    `Annotated[Flags, SomeDataclass]` gets only those of the dataclass's flags that were given.
    """
    if function is None:
        return functools.partial(command, positional=positional)

    parameters = [_parameter("context", typer.Context, inspect.Parameter.empty)]
    dataclass_by_name: dict[str, Any] = {}
    takes_given_flags = set()
    on_by_default = []
    for name, parameter in inspect.signature(function).parameters.items():
        dataclass = parameter.annotation
        if get_args(dataclass)[:1] == (Flags,):
            takes_given_flags.add(name)
            _, dataclass = get_args(dataclass)
        if not dataclasses.is_dataclass(dataclass):
            parameters.append(parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY))
            continue
        dataclass_by_name[name] = dataclass
        for field in flag_fields(dataclass):
            parameters.append(_field_parameter(field, is_positional=field.name == positional))
            if field.default is True:
                on_by_default.append(field.name)
    parameters += map(_negation_parameter, on_by_default)
    if positional:
        flag = typer.Option(f"--{positional}", help=f"The same as {positional.upper()}.")
        parameters.append(_parameter(f"{positional}_flag", Annotated[str | None, flag], default=None))

    def run(context: typer.Context, **values: Any) -> None:
        for name in on_by_default:
            if values.pop(f"no_{name}"):
                values[name] = False
        # LATENTSERVE_LORA is read here, a line at a time, because typer would split folder names at their spaces.
        if "lora" in values and not values["lora"]:
            values["lora"] = [line for line in os.environ.get("LATENTSERVE_LORA", "").splitlines() if line]
        try:
            if positional:
                values[positional] = _argument_or_flag(positional, values[positional], values.pop(f"{positional}_flag"))
            for name, dataclass in dataclass_by_name.items():
                fields = {field.name: values.pop(field.name) for field in flag_fields(dataclass)}
                values[name] = _given(context, dataclass, fields) if name in takes_given_flags else dataclass(**fields)
            function(**values)
        except ValueError as error:
            print(f"Error: {error}", file=sys.stderr)
            raise typer.Exit(1) from error

    run.__name__ = function.__name__
    run.__doc__ = function.__doc__
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def flag_fields(dataclass: Any) -> list[dataclasses.Field]:
    """Return the fields that are flags, which are those declared with `option`."""
    return [field for field in dataclasses.fields(dataclass) if "help" in field.metadata]


def _given(context: typer.Context, dataclass: Any, values: Flags) -> Flags:
    """Return the values that came from a flag or a variable, even those that equal their defaults."""
    given = {}
    for field in flag_fields(dataclass):
        value = values[field.name]
        source = context.get_parameter_source(field.name)
        has_own_source = source is not None and source.name != "DEFAULT"
        if has_own_source or value not in (field.default, []):  # as it may come from --model, or LATENTSERVE_NO_X
            given[field.name] = value
    return given


def _parameter(name: str, annotation: Any, default: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _field_parameter(field: dataclasses.Field, is_positional: bool) -> inspect.Parameter:
    """Return the parameter for a field, whose metadata holds typer's settings, such as `help` and `min`."""
    settings = {"envvar": f"LATENTSERVE_{field.name.upper()}", **field.metadata}
    flag = typer.Argument(**settings) if is_positional else typer.Option(**settings)
    return _parameter(field.name, Annotated[field.type, flag], field.default)


def _negation_parameter(name: str) -> inspect.Parameter:
    """Return a hidden flag, which exists so that `LATENTSERVE_NO_X` does what `--no-x` does."""
    flag = typer.Option(f"--without-{name}", envvar=f"LATENTSERVE_NO_{name.upper()}", hidden=True)
    return _parameter(f"no_{name}", Annotated[bool, flag], default=False)


def _argument_or_flag(name: str, argument: str | None, flag: str | None) -> str | None:
    """Return whichever was given. The flag wins over an argument that only came from the environment."""
    if flag is None:
        return argument
    if argument not in (flag, None, os.environ.get(f"LATENTSERVE_{name.upper()}")):
        raise ValueError(f"{name.upper()} is {argument}, and --{name} is {flag}. Give one of them.")
    return flag
