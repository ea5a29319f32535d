"""The examples in the docs run as they are written."""

import functools
import inspect
import json
import re
import sys
from types import ModuleType

import numpy as np
import pytest

from latentserve.kernels import masks
from latentserve.service.cli.config import settings_for
from latentserve.service.engine.engine import Engine
from tests.end_to_end.repository import ROOT
from tests.service.command_line import run


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def test_each_mask_type_has_a_working_request(server):
    *bodies, _ = [json.loads(block) for block in blocks("masks.md", "json")]
    assert all(server.answer(**body)["finish_reason"] for body in bodies)
    assert [body["mask"]["type"] for body in bodies] == [
        "causal",
        "bidirectional",
        "documents",
        "window",
        "rows",
        "dense",
    ]


def test_a_list_of_masks_holds_for_generated_tokens(server):
    body = json.loads(blocks("masks.md", "json")[-1]) | {"max_tokens": 12, "temperature": 0, "ignore_eos": True}
    answer = server.answer(**body, logprobs=True)
    query, key = np.indices((20, 20))
    visible = (key <= query) & (query - key < 4) & ((query < 6) | (key >= 6))
    whole = {"prompt": body["prompt"] + answer["token_ids"], "mask": {"type": "dense", "visible": visible.tolist()}}
    scored = server.answer(**whole, max_tokens=0, prompt_logprobs=True)
    assert answer["logprobs"] == scored["prompt_logprobs"][8:]


def test_the_masks_page_has_true_signatures_examples_and_pictures():
    constructors = (ROOT / "docs" / "masks.md").read_text().partition("| Of a `Mask`")[0]
    signatures = re.findall(r"^\| `((\w+)\(.*?\))`", constructors, re.MULTILINE)
    assert len(signatures) == 8
    for written, name in signatures:
        exec(f"def {written}: ...", names := {})
        documented, real = (inspect.signature(function).parameters for function in (names[name], getattr(masks, name)))
        assert list(documented.values()) == [item.replace(annotation=item.empty) for item in real.values()]
    _, *examples = blocks("masks.md", "python")
    exec("\n".join(examples), names := {})
    for shown, printed in re.findall(r"^print\((.*)\)  # (.*)", "\n".join(examples), re.MULTILINE):
        assert str(eval(shown, names)) == printed
    assert (ROOT / "docs" / "images" / "mask-composed.svg").read_text() == names["packed"].to_svg()


def test_scoring_answers_in_one_pass(server, monkeypatch):
    monkeypatch.setattr("httpx.Client", lambda base_url: server)
    exec(blocks("masks.md", "python")[0], names := {})
    for answer, score in names["scores"].items():
        answer_ids = names["tokens"](answer)
        alone = server.answer(prompt=[*names["shared"], names["last"], *answer_ids], max_tokens=0, prompt_logprobs=True)
        assert score == pytest.approx(sum(alone["prompt_logprobs"][-len(answer_ids) :]), abs=1e-4)


def test_the_python_page(checkpoint, monkeypatch, capsys):
    first, paged, generating, own_backend = blocks("python.md", "python")
    exec(first, {})
    assert (len(first.splitlines()), capsys.readouterr().out) == (5, "torch.Size([1, 8, 1024, 64])\n")
    exec(paged, {})
    monkeypatch.setattr(Engine, "load", functools.partial(Engine.load, str(checkpoint("dense"))))
    exec(generating, {})
    assert capsys.readouterr().out.count("[-") >= 3
    monkeypatch.setitem(sys.modules, "mine", ModuleType("mine"))
    exec(own_backend, vars(sys.modules["mine"]))
    status, output = run("check", "--backend", "mine:Mine", "--shape", "odd")
    assert (status, output.split()[0]) == (0, "mine")


def test_reading_hidden_states(server, monkeypatch):
    monkeypatch.setattr("httpx.Client", lambda base_url: server)
    (example,) = (block for block in blocks("research.md", "python") if "return_hidden_states" in block)
    exec(example, names := {})
    assert len(names["hidden_states"]) == server.answer("/tokenize", prompt=names["body"]["prompt"])["count"]


def test_the_config_file(tmp_path):
    (tmp_path / "config.toml").write_text(*blocks("several-models.md", "toml"))
    models, _ = settings_for({}, [], tmp_path / "config.toml")
    assert list(models.named) == ["chat", "granite-3.1", "embed"]


def test_the_teams_config_file(tmp_path):
    (tmp_path / "team.toml").write_text(*blocks("deployment.md", "toml"))
    models, server = settings_for({}, [], tmp_path / "team.toml")
    assert server.keys["ops"].admin and server.keys["ada"].models == list(models.named)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_to_files_and_headings():
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to {path}#{anchor}"
