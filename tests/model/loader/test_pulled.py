"""A bare `serve` offers what `pull` fetched, and nothing else that is on the disk."""

import asyncio

import pytest

from latentserve.model.loader.fetch import fetch
from latentserve.model.loader.hub import HubError, no_downloads
from latentserve.service.api.core.catalog import Catalog
from latentserve.service.api.core.state import ServerState
from latentserve.service.cli.config import settings_for
from tests.model.checkpoints import write_llama
from tests.service.command_line import run

DEFAULT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_a_running_server_follows_pull_and_rm(hub):
    write_llama(hub.files)
    models, options = settings_for({}, [], None)
    catalog = Catalog(ServerState(options), models)

    def offered():
        asked = len(hub.asked)
        asyncio.run(catalog.refresh())
        assert len(hub.asked) == asked
        return catalog.names()

    fetch("maker/private")
    assert offered() == [DEFAULT]
    assert run("pull", "maker/tiny", "--quantization", "int8")[0] == run("pull")[0] == 0
    (hub.cache / "pulled" / "damaged.json").write_text("[")
    assert offered() == [DEFAULT, "maker/tiny"]
    entry = catalog.entries["maker/tiny"]
    assert (entry.options.quantization, entry.prepared.spec.model_type) == ("int8", "llama")
    assert "no longer offers maker/tiny" in run("rm", "maker/tiny")[1]
    assert offered() == [DEFAULT]


def test_nothing_is_downloaded_for_a_request(hub):
    write_llama(hub.files)
    with no_downloads(), pytest.raises(HubError, match="latentserve pull"):
        fetch("maker/tiny")
    assert not hub.asked and fetch("maker/tiny")
