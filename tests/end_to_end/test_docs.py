"""The examples in the docs run as they are written."""

import functools
import json
import re
import sys
from types import ModuleType

import pytest

from latentserve.service.cli.config import settings_for
from latentserve.service.engine.engine import Engine
from tests.end_to_end.repository import ROOT
from tests.service.command_line import run


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def test_each_mask_type_has_a_working_request(server):
    bodies = [json.loads(block) for block in blocks("masks.md", "json")]
    assert all(server.answer(**body)["finish_reason"] for body in bodies)
    assert [body["mask"]["type"] for body in bodies] == [
        "causal",
        "bidirectional",
        "documents",
        "window",
        "rows",
        "dense",
    ]


def test_scoring_answers_in_one_pass(server, monkeypatch):
    monkeypatch.setattr("httpx.Client", lambda base_url: server)
    exec(*blocks("masks.md", "python"), names := {})
    for answer, score in names["scores"].items():
        answer_ids = names["tokens"](answer)
        alone = server.answer(prompt=[*names["shared"], names["last"], *answer_ids], max_tokens=0, prompt_logprobs=True)
        assert score == pytest.approx(sum(alone["prompt_logprobs"][-len(answer_ids) :]), abs=1e-4)


def test_the_python_page(checkpoint, monkeypatch, capsys):
    attention, generating, own_backend = blocks("python.md", "python")
    exec(attention, {})
    monkeypatch.setattr(Engine, "load", functools.partial(Engine.load, str(checkpoint("dense"))))
    exec(generating, {})
    assert capsys.readouterr().out.count("[-") >= 3
    monkeypatch.setitem(sys.modules, "mine", ModuleType("mine"))
    exec(own_backend, vars(sys.modules["mine"]))
    status, output = run("check", "--backend", "mine:Mine", "--shape", "odd")
    assert (status, output.split()[0]) == (0, "mine")


def test_the_config_file(tmp_path):
    (tmp_path / "config.toml").write_text(*blocks("several-models.md", "toml"))
    models, _ = settings_for({}, [], tmp_path / "config.toml")
    assert list(models.named) == ["chat", "granite-3.1", "embed"]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_to_files_and_headings():
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to {path}#{anchor}"
