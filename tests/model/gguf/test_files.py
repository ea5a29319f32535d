"""GGUF files: their tensor types, shards, vocabularies, damage, and choosing one among several."""

import hashlib
import logging
import re
import struct
import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch

from latentserve.model.chat.tokenizer import Tokenizer
from latentserve.model.config import Config
from latentserve.model.errors import ModelError
from latentserve.model.gguf import types
from latentserve.model.gguf.header import TensorInfo, read_header, tensor_type
from latentserve.model.gguf.vocabulary import Vocabulary
from latentserve.model.loader.prepare import prepare
from latentserve.service.engine.engine import Engine
from latentserve.service.engine.request import Request
from tests.conftest import shared_backend
from tests.model.checkpoints import CORPUS, write_checkpoint, write_sentencepiece
from tests.model.gguf_files import PLAIN_ROPE, WIDE, Type, dequantized_copy, random_bytes, write_gguf
from tests.model.steps import assert_near, load_decoder, random_tokens, run_steps
from tests.service.command_line import run

TOKENS = random_tokens(20)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("llama"), "llama", **PLAIN_ROPE, **WIDE)


def logprobs(file, backend):
    return run_steps(load_decoder(prepare(str(file)), backend), [TOKENS])[0]


def entry_for(kind, path, data=None):
    """Write a matrix of 512 inputs. Returns where it is, and its values as the `gguf` package has them."""
    data = random_bytes(kind, 6, 512) if data is None else data
    path.write_bytes(data.tobytes())
    return TensorInfo(path, "x", tensor_type(kind), (len(data), 512), 0), torch.from_numpy(gguf.dequantize(data, kind))


@pytest.mark.parametrize("name", types.STRUCTS)
def test_each_type_unpacks_to_its_makers_values_at_about_its_own_size(name, tmp_path):
    entry, expected = entry_for(Type[name], tmp_path / "data")
    blocks = types.read(entry).unpacked()
    cpu = shared_backend("cpu")
    assert blocks.values().equal(expected) and cpu.unpack(cpu.pack_blocks([blocks], None)).values.equal(expected)
    assert sum(part.nbytes for part in blocks.parts.values()) <= entry.size * (
        2 if name < "Q4" and "K" in name else 1.06
    )


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("name", types.STRUCTS)
def test_each_type_packs_straight_from_its_structs_with_rows_joined_and_reordered(name, gated, tmp_path):
    kind = Type[name]
    first, first_values = entry_for(kind, tmp_path / "first", random_bytes(kind, 70, 512))
    second, second_values = entry_for(kind, tmp_path / "second", random_bytes(kind, 90, 512, seed=1))
    order = torch.randperm(70, generator=torch.Generator().manual_seed(0))
    matrix = types.read(first).rows(order).joined([types.read(second).rows(slice(10, None))])
    expected = torch.cat([first_values[order], second_values[10:]])
    cpu = shared_backend("cpu")
    assert cpu.unpack(cpu.pack_file_blocks([matrix], None, gated=gated)).values.equal(expected)
    assert matrix.values().equal(expected)


def test_every_exponent_of_mxfp4_has_its_makers_scale(tmp_path):
    structs = np.full((15, 16, 17), 0x11, np.uint8)  # each code stands for the scale itself
    structs[..., 0] = np.arange(240).reshape(15, 16)
    entry, expected = entry_for(Type.MXFP4, tmp_path / "data", structs.reshape(15, -1))
    cpu = shared_backend("cpu")
    assert cpu.unpack(cpu.pack_file_blocks([types.read(entry)], None)).values.equal(expected)


@pytest.mark.parametrize("method", ["pack_file_blocks", "pack_blocks"])
def test_blocks_whose_scales_are_zero_are_skipped_and_rows_of_them_are_not_stored(method, tmp_path):
    structs = random_bytes(Type.Q4_0, 200, 512).reshape(200, 16, 18)
    scales = structs[..., :2].view(np.float16)
    scales[:, :3] = 0
    scales[:, 11:] = -0.0
    scales[:195] = 0
    entry, expected = entry_for(Type.Q4_0, tmp_path / "data", structs.reshape(200, -1))
    matrix = types.read(entry) if method == "pack_file_blocks" else types.read(entry).unpacked()
    cpu = shared_backend("cpu")
    packed = getattr(cpu, method)([matrix], None)
    assert packed.values.shape[2] == 1 and packed.k_ranges[0, :2].tolist() == [[96, 352], [0, 0]]
    assert cpu.unpack(packed).values.equal(expected)


def test_another_type_goes_to_int8_and_says_so(tmp_path, caplog):
    entry, expected = entry_for(Type.IQ2_XS, tmp_path / "data")
    with caplog.at_level(logging.WARNING):
        assert (types.read(entry).values() - expected).norm() < 0.01 * expected.norm()
    assert "IQ2_XS tensors are held in int8" in caplog.text


def test_quantised_value_heads_are_put_back_in_order(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "linear_value_head_dim": 32}
    source = write_checkpoint(tmp_path / "source", "qwen3_5_text", **sizes)
    file, tensors = write_gguf(source, tmp_path / "tiny.gguf", lambda name: Type.Q8_0)
    expected = logprobs(dequantized_copy(file, tensors, tmp_path / "wide.gguf"), shared_backend("reference"))
    assert_near(logprobs(file, shared_backend("reference")), expected)
    packed, plain = (load_decoder(prepare(str(file)), shared_backend(name)) for name in ("cpu", "reference"))
    assert packed.backend.unpack(packed.layers[0].mixer.w_out).values.equal(plain.layers[0].mixer.w_out.values)


def mixed(name):
    """As Q4_K_M, in which the values are not quantised as the keys are."""
    return Type.Q6_K if re.search("attn_v|output.w|ffn_down", name) else Type.Q4_K


def test_a_mixed_file_in_shards_runs_as_its_widened_weights(backend, llama, tmp_path):
    file, tensors = write_gguf(llama, tmp_path / "tiny.gguf", mixed, shards=3)
    expected = logprobs(dequantized_copy(file, tensors, tmp_path / "wide.gguf"), shared_backend("reference"))
    assert (logprobs(file, backend) - expected).abs().mean() < (0.03 if backend.name == "cpu" else 1e-4)
    next(tmp_path.glob("*00002-of*")).unlink()
    with pytest.raises(ModelError, match=r"tiny-00002-of-00003\.gguf: No such file"):
        prepare(str(file))


def test_a_file_is_a_whole_model_with_its_sources_tokens(llama, tmp_path):
    file, _ = write_gguf(llama, tmp_path / "sha256-of-it")
    ours = Tokenizer.load(prepare(str(file)))
    source = Tokenizer.load(llama)
    text = source.render_chat([{"role": "user", "content": f"{CORPUS} café 12345"}])
    assert (ours.encode(text), ours.templates, ours.eos_token) == (source.encode(text), source.templates, "<|im_end|>")
    assert run("chat", file, "--max-tokens", 5, input="Hi") == run("chat", llama, "--max-tokens", 5, input="Hi")


def test_sentencepieces_merges_follow_from_its_scores(tmp_path):
    source = Tokenizer.load(write_sentencepiece(tmp_path))
    tokens = [source._inner.id_to_token(id) for id in range(source.size)]
    keys = {"model": "llama", "tokens": tokens, "scores": [-float(id) for id in range(len(tokens))]}
    keys["token_type"] = [2, 3, 3, *[6] * 256, *[1] * 7]
    ours = Vocabulary(Config(tmp_path, {f"tokenizer.ggml.{key}": value for key, value in keys.items()})).tokenizer()
    assert ours.encode(text := "the  teeth é").ids == source.encode(text, add_special_tokens=False)
    assert ours.decode(ours.encode(text).ids) == text


def test_an_unknown_splitting_is_refused_and_a_tokenizer_is_the_way_out(llama, tmp_path):
    file, _ = write_gguf(llama, tmp_path / "tiny.gguf", pre="newfangled")
    with pytest.raises(ModelError, match=r'pre is "newfangled".* in --tokenizer'):
        Engine.load(str(file))
    engine = Engine.load(str(file), tokenizer=str(llama), kv_cache_tokens=64)
    assert len(engine.generate([Request(engine.tokenizer.encode("The"), 2, ignore_eos=True)])[0].tokens) == 2


def test_a_header_is_parsed_once_and_again_when_its_file_changes(tmp_path):
    def write(tokens):
        writer = gguf.GGUFWriter(tmp_path / "tiny.gguf", "llama")
        writer.add_token_list(tokens)
        writer.add_eos_token_id(7)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        return read_header(tmp_path / "tiny.gguf")

    tokens = ["é" * (index % 23) + str(index) for index in range(9000)] + ["long" * 50_000, "last"]
    header = write(tokens)
    assert header.metadata.get("tokenizer.ggml.tokens") == tokens
    assert header.metadata.get("tokenizer.ggml.eos_token_id") == 7
    assert header.digest == hashlib.sha256((tmp_path / "tiny.gguf").read_bytes()).hexdigest()
    assert read_header(tmp_path / "tiny.gguf") is header
    assert write(["other"]).metadata.get("tokenizer.ggml.tokens") == ["other"]


def patched(data, after, skip, format, value):
    at = data.index(after) + len(after) + skip
    return data[:at] + struct.pack(format, value) + data[at + struct.calcsize(format) :]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: data[:-100], "cut short or damaged: its tensors need"),
        (lambda data: data[:1000], "cut short or damaged"),
        (lambda data: b"version https://git-lfs", "is not a GGUF file"),
        (lambda data: patched(data, b"GGUF", 0, "<I", 1), "version 1"),
        (lambda data: patched(data, b"GGUF", 4, "<Q", 2**60), "declares 1,152,921,504,606,846,976 tensors"),
        (lambda data: patched(data, b"ggml.tokens", 8, "<Q", 2**40), "declares 1,099,511,627,776 values"),
        (lambda data: patched(data, b"ggml.tokens", 16, "<Q", 2**40), "its header runs to byte"),
        (lambda data: patched(data, b"token_embd.weight", 12, "<Q", 2**40), "lies over another|its tensors need"),
        (lambda data: patched(data, b"token_embd.weight", 20, "<I", 133), "unknown type 133"),
        (lambda data: patched(data, b"token_embd.weight", 20, "<I", Type.I32), "is stored as I32"),
        (lambda data: data.replace(b"llama", b"mamba"), 'general.architecture is "mamba"'),
        (lambda data: data.replace(b"blk.0.ffn_up", b"blk.0.ffn_op"), "lack model.layers.0.mlp.up_proj"),
    ],
)
def test_a_bad_file_is_refused_by_its_cause(llama, tmp_path, spoil, cause):
    file, _ = write_gguf(llama, tmp_path / "tiny.gguf")
    file.write_bytes(spoil(file.read_bytes()))
    with pytest.raises(ModelError, match=cause):
        load_decoder(prepare(str(file)), shared_backend("reference"))


def test_a_type_on_the_hub_is_downloaded_alone_and_only_once(hub, llama):
    (hub.files / "Q4_K_M").mkdir(parents=True)
    for name, shards in (("Q4_K_M/tiny-Q4_K_M", 2), ("tiny-Q4_K_S", 1), ("tiny.q8_0", 1), ("mmproj-Q8_0", 1)):
        write_gguf(llama, hub.files / f"{name}.gguf", shards=shards)
    folder = prepare("maker/tiny-GGUF:q4_k_m")
    assert set(hub.asked) == {f"Q4_K_M/tiny-Q4_K_M-0000{number}-of-00002.gguf" for number in (1, 2)}
    with pytest.raises(ModelError, match=r"has no Q5_K file\. .* one of Q4_K_M, Q4_K_S, Q8_0"):
        prepare("maker/tiny-GGUF:Q5_K")
    with pytest.raises(ModelError, match="write maker/tiny-GGUF:Q4_K_M"):
        prepare("maker/tiny-GGUF")
    with pytest.raises(ModelError, match="has several GGUF files"):
        prepare(str(hub.files))
    assert prepare(f"{hub.files}:Q8_0") == prepare(str(hub.files / "tiny.q8_0.gguf"))
    hub.go_down()
    assert prepare("maker/tiny-GGUF:Q4_K_M") == folder


def test_only_a_gguf_file_needs_the_gguf_package(llama, tmp_path, monkeypatch):
    imports = "import latentserve.model.load, latentserve.model.loader.store"
    subprocess.run([sys.executable, "-c", f"import sys; sys.modules['gguf'] = None; {imports}"], check=True)
    file, _ = write_gguf(llama, tmp_path / "tiny.gguf")
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(ModelError, match="pip install gguf"):
        prepare(str(file))
