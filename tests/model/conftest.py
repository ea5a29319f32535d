import functools
import time
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from latentserve.model.chat.chat_format import ChatFormat
from latentserve.model.chat.tokenizer import Tokenizer
from tests.model.hub import FIRST, serving_hub
from tests.model.templates import write_chat_tokenizer


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return functools.cache(lambda name: write_chat_tokenizer(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def chat_format(folder):
    return functools.cache(lambda name: ChatFormat(Tokenizer.load(folder(name))))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving_hub(tmp_path / "remote") as hub:
        hub.files = tmp_path / "remote" / FIRST
        hub.cache = tmp_path / "cache"
        hub.standard = tmp_path / "standard"
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": hub.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
        for name, value in (settings | {"HF_HUB_CACHE": str(hub.standard)}).items():
            monkeypatch.setattr(constants, name, value)
        for name, value in {"LATENTSERVE_CACHE_DIR": hub.cache, "HF_XET_CACHE": tmp_path / "xet"}.items():
            monkeypatch.setenv(name, str(value))
        for name in ("HF_HOME", "HF_HUB_CACHE"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setattr(
            "huggingface_hub.utils._http.time", SimpleNamespace(**vars(time) | {"sleep": lambda _: None})
        )
        hub.go_down = lambda: setattr(hub, "before", lambda name: 503)
        yield hub
