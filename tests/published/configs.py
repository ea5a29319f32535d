"""Size every model in a folder of published configs, as `serve --dry-run` does, and compare that with its files.

    python -m tests.published.configs FOLDER

FOLDER has a subfolder for each model, with its config.json and any hf_quant_config.json or index of shards. The files'
size is the index's. Without an index it is worked out from the parameters of transformers' model, and from what the
quantisation config says of each. The exit status is 1 if a size is off, or a family that we list is refused.
"""

import contextlib
import io
import json
import re
import sys
from collections import Counter
from fnmatch import fnmatch
from pathlib import Path

import torch
import transformers

from latentserve.model.errors import ModelError
from latentserve.model.families.registry import FAMILIES, MULTIMODAL
from latentserve.service.cli.models import dry_run
from latentserve.service.engine.options import EngineOptions

TOLERANCE = 0.08
OTHER_TOWERS = re.compile("vision|visual|audio|projector")  # which are not loaded
WEIGHTS = re.compile(r"(?:Weights\D*|The weights of .* take )([\d.]+) ([GM])B")
LEFT_OUT_KEYS = ("modules_to_not_convert", "ignore", "exclude_modules")
BITS = {"FP8": 8, "NVFP4": 4.5, "W4A16_NVFP4": 4.5, "fp8": 8, "mxfp4": 4.25}


def dry_run_bytes(folder):
    printed = io.StringIO()
    try:
        with contextlib.redirect_stdout(printed):
            dry_run(EngineOptions(str(folder), attention_backend="cpu", max_model_len=256, kv_cache_tokens=256))
    except ValueError as error:  # a model that is too large for this machine is sized in the message
        printed.write(str(error))
        if not WEIGHTS.search(printed.getvalue()):
            raise
    number, unit = WEIGHTS.search(printed.getvalue()).groups()
    return float(number) * {"G": 1e9, "M": 1e6}[unit]


def files_bytes(folder):
    if (index := folder / "model.safetensors.index.json").exists():
        return json.loads(index.read_text())["metadata"]["total_size"]
    config = json.loads((folder / "config.json").read_text())
    settings = config.get("quantization_config") or config.get("text_config", {}).get("quantization_config") or {}
    if (beside := folder / "hf_quant_config.json").exists():
        settings = json.loads(beside.read_text())["quantization"]
    return sum(tensor.numel() * bits_of(name, tensor, settings) / 8 for name, tensor in parameters(config))


def parameters(config):
    """Of the text model, by the names that a checkpoint gives them."""
    text = {key: value for key, value in config.get("text_config", config).items() if key != "quantization_config"}
    text["model_type"] = text["model_type"].replace("kimi_k2", "deepseek_v3")
    prefix = "language_model." if config["model_type"] == "kimi_k25" else ""
    with torch.device("meta"):
        if prefix or "text_config" not in config:
            model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**text))
        else:
            whole = {key: value for key, value in config.items() if key != "quantization_config"}
            model = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.for_model(**whole))
    return [(prefix + name, tensor) for name, tensor in model.named_parameters() if not OTHER_TOWERS.search(name)]


def bits_of(name, tensor, settings):
    module = name.removesuffix(".weight")
    if "quantized_layers" in settings:
        return BITS.get(settings["quantized_layers"].get(module, {}).get("quant_algo"), 16)
    left_out = [entry for key in LEFT_OUT_KEYS for entry in settings.get(key) or ()]
    never = tensor.ndim < 2 or re.search(r"embed_tokens|lm_head|conv1d|\.gate$|router|bias$", module)
    if not settings or never or any(matches(module, entry) for entry in left_out):
        return 16
    if settings.get("quant_method") == "compressed-tensors":
        weights = next(iter(settings["config_groups"].values()))["weights"]
        return weights["num_bits"] + 16 / (weights.get("group_size") or tensor.shape[-1])
    if "bits" in settings:
        return settings["bits"] + 20 / settings["group_size"]
    return BITS[settings.get("quant_algo") or settings["quant_method"]]


def matches(module, entry):
    if entry.startswith("re:"):
        return re.match(entry.removeprefix("re:"), module)
    return fnmatch(module, entry) or fnmatch(module, f"{entry}.*")


def verdict_on(folder):
    """A word for the outcome, and the figures or the message behind it."""
    try:
        ours = dry_run_bytes(folder)
    except ModelError as error:
        listed = json.loads((folder / "config.json").read_text()).get("model_type") in {*FAMILIES, *MULTIMODAL}
        return "refused" if listed else "another family", str(error).removeprefix(f"{folder}/")[:160]
    theirs = files_bytes(folder)
    figures = f"{ours / 1e9:.2f} GB for files of {theirs / 1e9:.2f} GB ({ours / theirs - 1:+.1%})"
    return "sized" if abs(ours / theirs - 1) <= TOLERANCE else "off", figures


def main(root):
    transformers.logging.set_verbosity_error()
    counts = Counter()
    for config in sorted(Path(root).glob("*/config.json")):
        verdict, detail = verdict_on(config.parent)
        counts[verdict] += 1
        print(f"{verdict:15}{config.parent.name}: {detail}")
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.items()) or f"{root} has no */config.json.")
    return int(not counts or counts["off"] + counts["refused"] > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
