"""Running the `latentserve` command in this process."""

from typer.testing import CliRunner

from latentserve.service.cli.main import app


def run(*arguments, input=None, **env):
    """Return the command's exit status and all that it printed. `env` is added to its environment."""
    result = CliRunner().invoke(
        app, list(map(str, arguments)), input, env=env | {"COLUMNS": "200"}, catch_exceptions=False
    )
    return result.exit_code, result.output
