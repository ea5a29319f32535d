"""The default model's names, and what a name that means nothing is told."""

import pytest

from latentserve.model.families.registry import read_model_spec
from latentserve.model.loader.prepare import prepare
from latentserve.service.cli.config import settings_for
from latentserve.service.engine.engine import Engine
from tests.model.checkpoints import write_llama
from tests.service.command_line import run

DEFAULT = "smollm2-mla"
SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize(
    ("arguments", "name", "model_type"),
    [([], SOURCE, "deepseek_v3"), ([DEFAULT], DEFAULT, "deepseek_v3"), ([SOURCE], SOURCE, "llama")],
)
def test_serve_gives_a_named_model_as_it_is_and_keeps_the_bare_name(hub, monkeypatch, arguments, name, model_type):
    write_llama(hub.files)
    served = []
    monkeypatch.setattr("latentserve.service.cli.serve.serve", lambda *options: served.extend(options))
    assert run("serve", *arguments)[0] == 0
    models, *_ = served
    assert list(models.named) == [name]
    assert Engine.load(models.first.model, attention_backend="reference").decoder.spec.model_type == model_type


def test_the_defaults_name_is_a_draft_model_and_a_tokenizer(hub):
    write_llama(hub.files)
    engine = Engine.load(SOURCE, draft_model=DEFAULT, tokenizer=DEFAULT, attention_backend="reference")
    assert engine.draft_model and engine.tokenizer.chat_template
    assert (hub.cache / "converted/HuggingFaceTB--SmolLM2-135M-Instruct/model/model.safetensors").exists()


def test_a_folder_with_the_defaults_name_is_served_only_when_it_is_named(hub, tmp_path, monkeypatch):
    write_llama(hub.files)
    write_llama(tmp_path / DEFAULT)
    monkeypatch.chdir(tmp_path)
    assert [read_model_spec(prepare(name)).model_type for name in (None, DEFAULT)] == ["deepseek_v3", "llama"]
    assert list(settings_for({}, [], None)[0].named) == [SOURCE]


@pytest.mark.parametrize("name", ["smollm2:135m", "smollm2", "hf.co/maker/tiny-GGUF:Q4_K_M"])
def test_one_of_ollamas_names_is_told_how_models_are_named(hub, name):
    hub.before = lambda _: 401
    status, output = run("serve", name, "--dry-run")
    assert status == 1 and "OWNER/REPO:TYPE" in output and DEFAULT in output
    assert "HF_TOKEN" not in output
