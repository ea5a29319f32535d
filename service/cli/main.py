"""The command line. Each command imports what it needs, so the kernel tools work with no web packages."""

import os
import re
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from latentserve.service.api.options import ServerOptions
from latentserve.service.cli.flags import Flags, command
from latentserve.service.cli.imports import long_lived_imports
from latentserve.service.cli.options import AnswerOptions, AttentionBenchOptions, BenchOptions, KernelOptions
from latentserve.service.engine.options import EngineOptions
from latentserve.service.logs import LogSettings, configure_logging

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
bench = typer.Typer(no_args_is_help=True, help="Measure, beside baselines.")
app.add_typer(bench, name="bench")

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")]
Plot = Annotated[Path | None, typer.Option(dir_okay=False, help="Also draw the results in this PNG or SVG file.")]


def _print_version(asked: bool) -> None:
    if asked:
        print(version("latentserve"))
        raise typer.Exit


@app.callback()
def main(_: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print it.")] = False) -> None:
    """An inference server for MLA and grouped-attention decoders."""
    configure_logging(LogSettings())
    if os.environ.get("LATENTSERVE_PORT", "").startswith("tcp://"):
        del os.environ["LATENTSERVE_PORT"]  # Kubernetes sets it in every pod, for a Service that is named latentserve


@app.command()
@command(positional="model")
def serve(
    engine_flags: Annotated[Flags, EngineOptions],
    server_flags: Annotated[Flags, ServerOptions],
    more_models: Annotated[
        list[str] | None, typer.Argument(metavar="more", help="More models, each loaded when it is asked for.")
    ] = None,
    config: Annotated[
        Path | None,
        typer.Option(
            envvar="LATENTSERVE_CONFIG",
            help="A TOML file of flags, models and keys. Flags beat it.",
        ),
    ] = None,
) -> None:
    """Run the server. With no MODEL, it has the default model and those that have been pulled."""
    with long_lived_imports():
        from latentserve.service.cli.config import settings_for

    if keys := server_flags.get("api_key") or _keys_in_environment():
        server_flags["api_key"] = keys
    read_settings = partial(settings_for, engine_flags | server_flags, more_models or [], config)
    models, server = read_settings()
    configure_logging(LogSettings(server.log_level, server.log_format))
    if server.dry_run:
        from latentserve.service.cli.models import dry_run

        for options in models.named.values():
            dry_run(options)
        return None
    if models.first.node_rank:
        from latentserve.service.engine.pipeline.stage import run_stage

        return run_stage(models.first)
    with long_lived_imports():
        from latentserve.service.cli.serve import serve

    return serve(models, server, read_settings if config else None)


def _keys_in_environment() -> list[str]:
    """Read the API keys' variables.

    typer would split a key at its spaces, and would take an empty variable for an unset one and leave the server open.
    """
    keys = []
    if "LATENTSERVE_API_KEY" in os.environ:
        keys.append(os.environ["LATENTSERVE_API_KEY"])
    if "LATENTSERVE_API_KEYS" in os.environ:
        keys += re.split(r"[,\s]+", os.environ["LATENTSERVE_API_KEYS"].strip(", \r\n"))
    return keys


@app.command()
@command
def generate(
    prompt: Annotated[str, typer.Argument(help="The text, or - to read it from a pipe.")],
    engine: EngineOptions,
    options: AnswerOptions,
    chat: Annotated[bool, typer.Option("--chat/--raw", help="Use the chat template, if there is one.")] = True,
    image: Annotated[
        list[Path] | None, typer.Option(help="A picture to show the model. Give it once for each.")
    ] = None,
) -> None:
    """Stream one answer to the terminal. It needs no server, and --url uses one."""
    from latentserve.service.cli import terminal

    terminal.generate(prompt, engine, options, chat, image or [])


@app.command()
@command(positional="model")
def chat(engine: EngineOptions, options: AnswerOptions) -> None:
    """Hold a conversation in the terminal, with no server or with --url. Each line, typed or piped, is a turn."""
    from latentserve.service.cli import terminal

    terminal.chat(engine, options)


@app.command("run-batch")
@command
def run_batch(
    input_file: Annotated[Path, typer.Option("-i", "--input-file", help="Requests, in OpenAI's batch format.")],
    output_file: Annotated[Path, typer.Option("-o", "--output-file", help="Answers are added to it.")],
    engine: EngineOptions,
    served_model_name: Annotated[str | None, typer.Option(help="The name that the lines use.")] = None,
) -> None:
    """Answer a file of requests, with no server. Run again, it does what the output lacks, and what failed."""
    from latentserve.service.cli.run_batch import run_batch

    num_failed = run_batch(input_file, output_file, engine, served_model_name)
    raise typer.Exit(1 if num_failed else 0)


@app.command()
@command(positional="model")
def pull(engine: EngineOptions) -> None:
    """Download and prepare a model, so that serving it needs no network. A bare serve then offers it."""
    from latentserve.service.cli import models

    models.pull(engine)


@app.command("list")
@command
def list_models() -> None:
    """Show the models on disk, and what was derived from them."""
    from latentserve.service.cli import models

    models.list_models()


@app.command()
@command
def rm(
    model: Annotated[str, typer.Argument(help="As latentserve list names it, or OWNER/REPO:TYPE for one GGUF type.")],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Remove it from the hub's shared cache too.")] = False,
) -> None:
    """Remove what latentserve stored for a model. A folder of your own is never touched."""
    from latentserve.service.cli import models

    models.remove(model, yes)


@app.command()
@command
def convert(
    source: Annotated[str, typer.Argument(help="A folder or a hub id.")],
    out: Path,
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit on the hub.")] = None,
) -> None:
    """Export a Llama checkpoint as a DeepSeek-V3 one, to serve but not to train."""
    from latentserve.kernels.progress import PROGRESS
    from latentserve.model.loader.convert import convert
    from latentserve.service.cli.process import raise_on_interrupt

    raise_on_interrupt()
    with PROGRESS:
        convert(source, out, revision)
    print(f"Wrote {out}. Serve it with: latentserve serve {out}")
    print("Do not train it: one optimiser step ruins its scaled weights. Train the source, and convert again.")


@app.command()
@command
def check(options: KernelOptions, as_json: AsJson = False) -> None:
    """Check every kernel on this machine against float64. Exits 1 if one is wrong."""
    from latentserve.service.cli.kernels import run_check

    passed = run_check(options, as_json)
    raise typer.Exit(0 if passed else 1)


@bench.command("kernels")
@command
def bench_kernels(
    options: KernelOptions,
    q_lens: Annotated[str, typer.Option(help="Each sequence's queries, with commas between them.")] = "",
    kv_lens: Annotated[str, typer.Option(help="Each sequence's keys. By default, 128 queries over 1,024.")] = "",
    as_json: AsJson = False,
    plot: Plot = None,
    # The server passes an earlier report's ceilings, as its diagnostics page times one kernel at a time.
    ceilings: Annotated[str, typer.Option(hidden=True)] = "",
) -> None:
    """Time every kernel, beside this machine's ceilings and beside torch."""
    from latentserve.service.bench import plots
    from latentserve.service.cli.kernels import run_benchmark

    with plots.saved_figure(plot) as figure:
        report = run_benchmark(options, q_lens, kv_lens, as_json, ceilings)
        if figure:
            plots.draw_kernels(figure, report)


@bench.command("attention")
@command
def bench_attention(options: AttentionBenchOptions, as_json: AsJson = False) -> None:
    """Time the Python attention functions, beside SDPA, compiled FlexAttention and transformers' MLA."""
    from latentserve.service.cli.kernels import run_attention_benchmark

    run_attention_benchmark(options, as_json)


@bench.command("serve")
@command(positional="model")
def bench_serve(engine: EngineOptions, options: BenchOptions, as_json: AsJson = False, plot: Plot = None) -> None:
    """Time the server over HTTP, in turns with a peer and with transformers."""
    from latentserve.service.bench import plots
    from latentserve.service.cli.bench_serve import measure, show

    with plots.saved_figure(plot) as figure:
        report = measure(engine, options)
        show(report, as_json)
        if figure:
            plots.draw_serving(figure, report)
