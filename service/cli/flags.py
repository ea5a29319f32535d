"""Command-line flags and environment variables, made from the fields of a dataclass."""

import dataclasses
import functools
import inspect
import os
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

Command = Callable[..., None]


def _parameter(field: dataclasses.Field, positional: bool) -> inspect.Parameter:
    settings = {"envvar": f"LATENTSERVE_{field.name.upper()}", **field.metadata}
    flag = typer.Argument(**settings) if positional else typer.Option(**settings)
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(field.name, kind, default=field.default, annotation=Annotated[field.type, flag])


def _negation(name: str) -> inspect.Parameter:
    """`--no-x` has a variable of its own too."""
    flag = typer.Option(f"--without-{name}", envvar=f"LATENTSERVE_NO_{name.upper()}", hidden=True)
    return inspect.Parameter(
        f"no_{name}", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=Annotated[bool, flag]
    )


def _as_flag(name: str) -> inspect.Parameter:
    """A positional argument may be given as a flag too."""
    flag = typer.Option(f"--{name}", help=f"The same as {name.upper()}.")
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(f"{name}_flag", kind, default=None, annotation=Annotated[str | None, flag])


def _either(name: str, argument: str | None, flag: str | None) -> str | None:
    if flag is not None and argument not in (flag, None, os.environ.get(f"LATENTSERVE_{name.upper()}")):
        raise ValueError(f"{name.upper()} is {argument}, and --{name} is {flag}. Give one of them.")
    return argument if flag is None else flag


def command(function: Command | None = None, *, positional: str = "") -> Any:
    """Spread each dataclass parameter into flags, and report bad input as one line with exit status 1."""
    if function is None:
        return functools.partial(command, positional=positional)
    parameters, groups, switches = [], {}, []
    for name, parameter in inspect.signature(function).parameters.items():
        if dataclasses.is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            parameters += [_parameter(field, field.name == positional) for field in dataclasses.fields(groups[name])]
            switches += [field.name for field in dataclasses.fields(groups[name]) if field.default is True]
        else:
            parameters.append(parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY))
    parameters += [*map(_negation, switches), *([_as_flag(positional)] if positional else [])]

    def run(**values: Any) -> None:
        for name in switches:
            values[name] &= not values.pop(f"no_{name}")
        if "lora" in values:  # the parser would split a folder's name at its spaces
            values["lora"] = values["lora"] or [*filter(None, os.environ.get("LATENTSERVE_LORA", "").splitlines())]
        try:
            if positional:
                flag = values.pop(f"{positional}_flag")
                values[positional] = _either(positional, values[positional], flag)
            for name, group in groups.items():
                values[name] = group(**{field.name: values.pop(field.name) for field in dataclasses.fields(group)})  # type: ignore[operator]
            function(**values)
        except ValueError as error:
            print(f"Error: {error}", file=sys.stderr)
            raise typer.Exit(1) from error

    run.__name__, run.__doc__ = function.__name__, function.__doc__
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
