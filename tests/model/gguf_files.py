"""GGUF files, written with the `gguf` package from tiny checkpoints."""

import json
import re

import gguf
import numpy as np

from tests.model.gguf.converter import ARCHITECTURES, add_keys, converted_tensors, read_config

Type = gguf.GGMLQuantizationType
PLAIN_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
# Sizes that the K-quants' blocks of 256 divide.
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "head_dim": 64, "num_attention_heads": 4}
FLOAT_PLACES = {"Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,), "MXFP4": ()}  # of the fp16 numbers in a block
FLOAT_PLACES |= dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2))


def random_bytes(kind, *shape, seed=0):
    """Draw a tensor of any type, with values of a tiny model's size. The package quantises to few types."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    rng = np.random.default_rng(seed)
    blocks = rng.integers(256, size=(*shape[:-1], shape[-1] // weights, size), dtype=np.uint8)
    if kind == Type.MXFP4:
        blocks[..., 0] = rng.integers(119, 122, blocks.shape[:-1])
    floats = [blocks[..., at : at + 2].view(np.float16) for at in FLOAT_PLACES.get(kind.name, (0,))]
    for scales in floats:
        scales[...] = rng.choice([-1, 1], scales.shape) * rng.uniform(0.5, 1, scales.shape)
    spread = gguf.dequantize(blocks.reshape(*shape[:-1], -1), kind).std() * shape[-1] ** 0.5
    for scales in floats:
        scales /= spread
    return blocks.reshape(*shape[:-1], -1)


def write_gguf(folder, path, kind_of=lambda name: Type.F32, pre="gpt-2", shards=1, keys=None, more=None):
    """Convert a checkpoint. Returns the first shard, and the data and the type of each tensor.

    `kind_of` gives a matrix's type by its name, and one that is not to be F32 is drawn afresh. `keys` change the
    architecture's scales, where None removes one. `more` are further tensors.
    """
    config = read_config(folder)
    tensors = converted_tensors(folder, config)
    tensors_per_shard = -(-len(tensors) // shards) if shards > 1 else 0
    writer = gguf.GGUFWriter(path, ARCHITECTURES[config["model_type"]], split_max_tensors=tensors_per_shard)
    add_keys(writer, config)
    for key, value in (keys or {}).items():
        writer.kv_data[0].pop(f"{writer.arch}.{key}", None)
        if value is not None:
            writer.add_key_value(f"{writer.arch}.{key}", value, gguf.GGUFValueType.get_type(value))
    _add_tokenizer(writer, folder, config["vocab_size"], pre)
    for name, (data, kind) in (more or {}).items():
        writer.add_tensor(name, data, raw_dtype=kind)
    written = {}
    for seed, (name, values) in enumerate(tensors.items()):
        kind = kind_of(name) if values.ndim > 1 and not re.search("gate_inp|conv1d", name) else Type.F32
        data = values.contiguous().numpy() if kind == Type.F32 else random_bytes(kind, *values.shape, seed=seed)
        writer.add_tensor(name, data, raw_dtype=kind)
        written[name] = data, kind
    finish(writer)
    return writer.format_shard_names(path)[0], written


def dequantized_copy(source, tensors, path):
    """Write the same model in F32, as the package dequantises it."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.", "split.")):
            writer.add_key_value(name, field.contents(), *field.types)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, gguf.dequantize(data, kind))
    finish(writer)
    return path


def _add_tokenizer(writer, folder, size, pre):
    saved = json.loads((folder / "tokenizer.json").read_text())
    tokens = sorted(saved["model"]["vocab"], key=saved["model"]["vocab"].get)
    special = [token["content"] for token in saved["added_tokens"]]
    tokens += [token for token in special if token not in tokens]
    unused = size - len(tokens)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens + [f"[PAD{number}]" for number in range(unused)])
    writer.add_token_types([3 if token in special else 1 for token in tokens] + [5] * unused)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
