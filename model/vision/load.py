"""Finding a model's vision tower: its spec, and the files that hold its weights."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from latentserve.model.config import Config
from latentserve.model.errors import ModelError
from latentserve.model.families.registry import read_model_spec
from latentserve.model.gguf.header import read_header
from latentserve.model.loader.checkpoint import Checkpoint, files_for_part
from latentserve.model.loader.fetch import fetch, fetch_beside
from latentserve.model.loader.gguf import first_shard
from latentserve.model.loader.hub import HubError
from latentserve.model.loader.mmproj import mmprojs_beside, named_mmproj
from latentserve.model.pipeline import ModelPart
from latentserve.model.vision.families import gemma, idefics3, qwen
from latentserve.model.vision.mmproj import Mmproj, MmprojSource
from latentserve.model.vision.spec import VisionSpec
from latentserve.model.weights.source import WeightSource

# Each reads a tower's spec from config.json, the image processor's settings and the decoder's hidden size.
FAMILIES: dict[str, Callable[[Config, Config, int], VisionSpec]] = {
    model_type: read for file in (gemma, idefics3, qwen) for model_type, read in file.MODEL_TYPES.items()
}
PROJECTOR_TYPES = gemma.PROJECTOR_TYPES | idefics3.PROJECTOR_TYPES | qwen.PROJECTOR_TYPES
PROCESSOR_FILE = "processor_config.json"  # newer checkpoints have the settings in its `image_processor`
IMAGE_PROCESSOR_FILE = "preprocessor_config.json"
TOWER_PART = ModelPart(range(0), has_embedding=True, has_lm_head=False)  # it holds what is no layer or head

logger = logging.getLogger("latentserve")


class TowerFiles(NamedTuple):
    """A tower that is ready to be loaded."""

    spec: VisionSpec
    open: Callable[[], WeightSource]


class UnusableTower(ModelError):
    """A model has a tower that latentserve cannot run, or cannot find."""


def find_tower(
    model: str, revision: str | None, folder: Path, *, mmproj: str | None = None, weights: bool = True
) -> TowerFiles | None:
    """Return the tower of the model that `fetch` put in `folder`. With `weights`, download those that it lacks.

    A tower that cannot be run is left out with a warning, and the model still serves text. If `mmproj` names it, that
    is an error instead.
    """
    config = Config.read(folder / "config.json")
    is_gguf = config.section("quantization_config").get("quant_method") == "gguf"
    if mmproj and not is_gguf:
        raise ModelError(f"--mmproj is for a GGUF file, and {model} is not one. Leave it out.")
    if mmproj:
        return _in_mmproj(named_mmproj(mmproj, model, revision, first_shard(folder), download=weights), config)
    try:
        if is_gguf:
            return _beside_gguf(model, revision, first_shard(folder), config, weights)
        return _in_checkpoint(model, revision, folder, config, weights) if "vision_config" in config else None
    except UnusableTower as error:
        logger.warning("%s will see no images. %s", model, error)
        return None


def _in_checkpoint(model: str, revision: str | None, folder: Path, config: Config, weights: bool) -> TowerFiles:
    text_spec = read_model_spec(folder)
    try:
        read = FAMILIES[config.choice("model_type", *sorted(FAMILIES))]
        fetch_beside(model, folder, [PROCESSOR_FILE, IMAGE_PROCESSOR_FILE])
        spec = read(config, _processor_settings(folder), text_spec.hidden_size)
    except ModelError as error:
        raise UnusableTower(str(error)) from error
    named_as_tower = replace(text_spec, naming=spec.naming)
    open_checkpoint = partial(Checkpoint, folder, named_as_tower, TOWER_PART)
    if weights:
        fetch(model, revision, files=partial(files_for_part, named_as_tower, TOWER_PART))
        if not open_checkpoint().stored:
            raise UnusableTower(f"The weights in {folder} hold no vision tower.")
    return TowerFiles(spec, open_checkpoint)


def _processor_settings(folder: Path) -> Config:
    nested = Config.read(folder / PROCESSOR_FILE, optional=True).section("image_processor")
    return nested if nested.values else Config.read(folder / IMAGE_PROCESSOR_FILE)


def _beside_gguf(model: str, revision: str | None, file: Path, text: Config, download: bool) -> TowerFiles | None:
    """Return the tower in the first `mmproj` file that fits. Only a model that could have one is given a search."""
    tokens = [kind.token for kind in PROJECTOR_TYPES.values() if text.get("model_type") in kind.text_types]
    if not any(token in read_header(file).metadata.get("tokenizer.ggml.tokens", []) for token in tokens):
        return None
    try:
        paths = mmprojs_beside(model, revision, file, download=download)
    except HubError as error:
        raise UnusableTower(str(error)) from error
    problems = []
    for path in paths:
        try:
            tower = _in_mmproj(path, text)
        except ModelError as error:
            problems.append(str(error))
        else:
            logger.info("The vision tower is in %s", path)
            return tower
    if problems:
        raise UnusableTower(problems[0])
    logger.info("%s has no mmproj file of its own beside it, so it will see no images. --mmproj names one.", model)
    return None


def _in_mmproj(path: Path, text: Config) -> TowerFiles:
    mmproj = Mmproj.read(path)
    keys = mmproj.keys
    kind = PROJECTOR_TYPES.get(str(keys.get("projector_type")))
    if not kind:
        raise keys.error("projector_type", f"latentserve reads only {', '.join(sorted(PROJECTOR_TYPES))}")
    if text.get("model_type") not in kind.text_types:
        raise keys.error("projector_type", f"the model is a {text.get('model_type')}. Use the model's own mmproj file")
    width = text.integer("hidden_size")
    if keys.integer("projection_dim") != width:
        raise keys.error("projection_dim", f"the model's embeddings are {width} wide. Use the model's own mmproj file")
    config, settings = (Config(path, values) for values in kind.configs(mmproj, text))
    spec = FAMILIES[config.get("model_type")](config, settings, width)
    processor = replace(spec.processor, image_token=kind.image_token or spec.processor.image_token)
    spec = replace(spec, processor=processor, stored_bits=mmproj.stored_bits)
    return TowerFiles(spec, partial(MmprojSource, mmproj, spec))
