"""The command line. Each command imports what it needs, so the kernel tools work with no web packages."""

import logging
import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from latentserve.service.engine.options import EngineOptions
from latentserve.service.flags import command
from latentserve.service.options import ServerOptions

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """An inference server for DeepSeek-V3 style MLA decoders."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("latentserve").setLevel(logging.INFO)


@app.command()
@command(positional="model")
def serve(engine: EngineOptions, server: ServerOptions) -> None:
    """Run the server."""
    from latentserve.service.api.server import serve

    # The parser takes an empty variable for an unset one, which would leave the server open.
    key = os.environ.get("LATENTSERVE_API_KEY") if server.api_key is None else server.api_key
    if key is not None and not key.strip():
        raise ValueError("--api-key, or LATENTSERVE_API_KEY, is empty. Give a key, or leave it out.")
    serve(engine, server)


@app.command()
@command
def generate(
    prompt: str,
    engine: EngineOptions,
    max_tokens: Annotated[int, typer.Option(min=0)] = 256,
    temperature: Annotated[float, typer.Option(min=0)] = 0,
    seed: int | None = None,
    chat: Annotated[bool, typer.Option("--chat/--raw", help="Use the chat template, if there is one.")] = True,
) -> None:
    """Stream one answer to the terminal, with no server."""
    from latentserve.service.engine.engine import Engine
    from latentserve.service.engine.request import Request, Sampling

    loaded = Engine.load(**asdict(engine))
    if (tokenizer := loaded.tokenizer) is None:
        raise ValueError(f"{engine.model} has no tokenizer.json, so it cannot read text.")
    templated = chat and tokenizer.chat_template is not None
    text = tokenizer.render_chat([{"role": "user", "content": prompt}]) if templated else prompt
    ids = tokenizer.encode(text, add_special_tokens=not templated)
    for event in loaded.stream([Request(ids, max_tokens, Sampling(temperature, seed=seed))]):
        if event.error:
            raise ValueError(event.error)
        print(event.text, end="", flush=True)
    print()


@app.command()
@command
def convert(source: Annotated[str, typer.Argument(help="A folder or a hub id.")], out: Path) -> None:
    """Write a Llama-family checkpoint as a DeepSeek-V3 one."""
    from latentserve.model.convert import convert

    convert(source, out)
    print(f"Wrote {out}. Serve it with: latentserve serve {out}")
