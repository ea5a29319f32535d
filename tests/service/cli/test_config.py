"""What `serve` makes of its arguments, its variables and its config file."""

import pytest

from tests.service.command_line import run

CONFIG = """
port = 9000
max_num_seqs = 8
enable_prefix_caching = false
tokenizer = "maker/words"
shutdown_timeout = 5
api_key = ["secret"]

[models.chat]
model = "maker/chat"
lora = ["tuned=adapters/tuned"]

[models."code-1.5"]
model = "maker/code"
max_num_seqs = 2
revision = "v2"
"""


@pytest.fixture
def serve(monkeypatch, tmp_path):
    """Run the command, and return the models and the options that it would serve with, or else its error."""
    served = []
    monkeypatch.setattr("latentserve.service.cli.serve.serve", lambda *settings: served.append(settings[:2]))

    def serve(*arguments, config=None, **env):
        if config is not None:
            (tmp_path / "config.toml").write_text(config)
            arguments += ("--config", tmp_path / "config.toml")
        status, output = run("serve", *arguments, **env)
        return output if status else served.pop()

    return serve


def test_flags_that_name_files_are_for_the_first_model(serve):
    flags = "--revision", "v2", "--lora", "x=y", "--max-model-len", 99, "--served-model-name", "first"
    models, _ = serve("a/a", "b/b", *flags)
    assert {name: (one.model, one.revision, one.lora, one.max_model_len) for name, one in models.named.items()} == {
        "first": ("a/a", "v2", ["x=y"], 99),
        "b/b": ("b/b", None, None, 99),
    }
    assert models.for_pulled is None
    pulled = serve(*flags)[0].for_pulled
    assert (pulled.revision, pulled.lora, pulled.max_model_len) == (None, None, 99)
    assert list(serve(LATENTSERVE_MODEL="my models/a")[0].named) == ["my models/a"]


def test_a_table_beats_the_top_level(serve):
    models, server = serve(config=CONFIG)
    assert (server.port, server.shutdown_timeout, server.api_key) == (9000, 5, ["secret"])
    assert {name: (one.model, one.max_num_seqs, one.tokenizer, one.revision) for name, one in models.named.items()} == {
        "chat": ("maker/chat", 8, "maker/words", None),
        "code-1.5": ("maker/code", 2, None, "v2"),
    }
    assert not any(one.enable_prefix_caching for one in models.named.values())


def test_a_flag_beats_a_variable_which_beats_the_file(serve):
    env = {"LATENTSERVE_PORT": "9001", "LATENTSERVE_MAX_NUM_SEQS": "4", "LATENTSERVE_API_KEY": "a b"}
    models, server = serve(config=CONFIG, **env)
    assert (server.port, server.api_key, models.named["code-1.5"].max_num_seqs) == (9001, ["a b"], 4)
    models, server = serve("--port", 8000, "--max-num-seqs", 64, "--enable-prefix-caching", config=CONFIG, **env)
    assert (server.port, models.first.max_num_seqs, models.first.enable_prefix_caching) == (8000, 64, True)  # defaults
    assert not serve(config="diagnostics = true", LATENTSERVE_NO_DIAGNOSTICS="1")[1].diagnostics
    assert serve("--node-rank", 0, "--nnodes", 2, config='master_addr = "10.0.0.1"')[0].first.stages == 2


def test_arguments_choose_among_the_files_models(serve):
    models, _ = serve("code-1.5", "maker/other", config=CONFIG)
    assert {name: one.model for name, one in models.named.items()} == {
        "code-1.5": "maker/code",
        "maker/other": "maker/other",
    }


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ("max_model_length = 5", "unknown key max_model_length. The nearest known one is max_model_len."),
        ('[models.a]\nmodle = "a"', "unknown key models.a.modle. The nearest known one is model."),
        ('[model.a]\nmodel = "a"', "at model: Input should be a valid string"),
        ('[models.a]\nmodel = "a"\nport = 1', "port is for the whole server"),
        ('[models.a-0.6b]\nmodel = "a"', "needs quotes"),
        ("[models.a]\nthreads = 1", "at models.a.model: Field required"),
        ('models = ["a"]', "at models: Input should be a table"),
        ("port = 70000", "at port: Input should be less than or equal to 65535"),
        ('threads = "2"', "at threads: Input should be a valid integer"),
        ("max_memory_gb = nan", "at max_memory_gb"),
        ('dtype = "int8"', "'bfloat16'"),
        ('api_key = "hidden"', "at api_key: Input should be a valid list"),
        ('api_key = [""]', "is empty"),
        ('[keys.ada]\nkey = "hidden"\nadmn = true', "unknown key keys.ada.admn. The nearest known one is admin."),
        ('[keys.ada]\napi_key = "hidden"', "Here it is spelt key."),
        ('[keys]\nada = "hidden"', "at keys.ada: Input should be a table"),
        ("[keys.ada]\nadmin = true", "at keys.ada.key: Field required"),
        ("[keys.ada]\nkey = hidden", "is not TOML"),
        ('[keys.ada]\nkey = " "', "The key of [keys.ada] is empty"),
        ('[keys.ada]\nkey = "hidden-é"', "The key of [keys.ada] must be printable ASCII"),
        ('[keys.ada.b]\nkey = "hidden"', 'needs quotes, as in [keys."'),
        ('[keys.ada]\nkey = "hidden"\nadmin = "false"', "at keys.ada.admin: Input should be a valid boolean"),
        ('[keys.ada]\nkey = "hidden"\nmodels = "a"', "at keys.ada.models: Input should be a valid list"),
        ('[keys.ada]\nkey = "hidden"\ntokens_per_minute = 0', "greater than or equal to 1"),
        ('api_key = ["hidden"]\n[keys.ada]\nkey = "hidden "', "The keys api-key-1 and ada are the same"),
        ('[keys.hidden]\nkey = "hidden"', "has a key as its NAME"),
        ('[keys."a\\nb"]\nkey = "hidden"', "1 to 64 letters"),
        ('[keys.anonymous]\nkey = "hidden"', "gives to other callers"),
        ("[named_keys.ada]", "unknown key named_keys"),
        ('ssl_keyfile = "key.pem"', "--ssl-keyfile needs --ssl-certfile"),
        ('ssl_certfile = ""', "is empty"),
        ("port = ", "is not TOML"),
        ('model = "a"\n[models.b]\nmodel = "b"\ntool_call_parser = "x"', "For b: tool_call_parser is 'x'"),
        ('model = "a"\n[models.b]\nmodel = "b"\nlora = ["a=c"]', "a served model's name"),
    ],
)
def test_an_error_names_the_key(serve, config, words):
    error = serve(config=config)
    assert words in error and "hidden" not in error


def test_a_file_as_windows_saves_it(serve, tmp_path):
    file = tmp_path / "windows.toml"
    text = '[keys.ada]\r\nkey = "two words"\r\n'
    file.write_bytes(text.encode("utf-8-sig"))
    assert serve("--config", file)[1].keys["ada"].secret == "two words"
    file.write_bytes(text.encode("utf-16"))
    assert "is not in UTF-8" in serve("--config", file)


def test_models_that_cannot_share_a_server(serve):
    assert "Two models or adapters have the name a" in serve("a", "a")
    assert "has one model" in serve("a", "b", "--pipeline-parallel-size", 2)
    assert "Cannot read absent.toml" in serve("--config", "absent.toml")
