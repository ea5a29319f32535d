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
from latentserve.model.loader.checkpoint import Checkpoint, files_for_part
from latentserve.model.loader.fetch import fetch, fetch_beside
from latentserve.model.pipeline import ModelPart
from latentserve.model.vision.families import gemma, idefics3, qwen
from latentserve.model.vision.spec import VisionSpec
from latentserve.model.weights.source import WeightSource

# Each reads a tower's spec from config.json, the image processor's settings and the decoder's hidden size.
FAMILIES: dict[str, Callable[[Config, Config, int], VisionSpec]] = {
    model_type: read for file in (gemma, idefics3, qwen) for model_type, read in file.MODEL_TYPES.items()
}
PROCESSOR_FILE = "processor_config.json"  # newer checkpoints have the settings in its `image_processor`
IMAGE_PROCESSOR_FILE = "preprocessor_config.json"
TOWER_PART = ModelPart(range(0), has_embedding=True, has_lm_head=False)  # it holds what is no layer or head

logger = logging.getLogger("latentserve")


class TowerFiles(NamedTuple):
    """A tower that is ready to be loaded."""

    spec: VisionSpec
    open: Callable[[], WeightSource]


def find_tower(
    model: str, revision: str | None, folder: Path, *, mmproj: str | None = None, weights: bool = True
) -> TowerFiles | None:
    """Return the tower of the model that `fetch` put in `folder`, and download whatever it lacks.

    A tower that cannot be run is left out with a warning, and the model still serves text.
    """
    config = Config.read(folder / "config.json")
    if mmproj:
        raise ModelError(f"--mmproj is for a GGUF file, and {model} is not one. Leave it out.")
    if "vision_config" not in config:
        return None
    try:
        return _in_checkpoint(model, revision, folder, config, weights)
    except UnusableTower as error:
        logger.warning("%s will see no images. %s", model, error)
        return None


class UnusableTower(ModelError):
    """A model's config has a tower that latentserve cannot run, or that its files do not hold."""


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
