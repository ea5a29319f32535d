"""Preparing all that a set of options names (a model, its tower, a draft model and encoders) without loading it."""

from functools import partial
from typing import NamedTuple

from latentserve.model.chat.tokenizer import VOCABULARY_FILES
from latentserve.model.encoders.spec import EncoderSpec, EncoderTask
from latentserve.model.loader.prepare import prepare, prepare_tokenizer
from latentserve.model.spec import ModelSpec
from latentserve.model.vision.spec import VisionSpec
from latentserve.service.engine.embedder import prepare_encoder, wanted_encoders
from latentserve.service.engine.options import EngineOptions
from latentserve.service.engine.weights.loading import OnlyEncodes, runnable_spec, wanted_tower


class PreparedModel(NamedTuple):
    """What the configs say of a model, and of those that are loaded with it."""

    spec: ModelSpec
    task: EncoderTask | None  # if the model itself is an encoder
    has_tokenizer: bool
    vision: VisionSpec | None
    draft: ModelSpec | None
    encoders: dict[EncoderTask, EncoderSpec]  # with the model itself, if it is one

    @property
    def other_specs(self) -> list[ModelSpec]:
        """The specs of the draft model and of the encoders beside the model."""
        beside = [encoder.model for task, encoder in self.encoders.items() if task != self.task]
        return [self.draft, *beside] if self.draft else beside


def prepare_model(options: EngineOptions, *, weights: bool, tokenizer: bool = True) -> PreparedModel:
    """Download and convert what is not here yet: the configs and, if asked, the weights and any `--tokenizer`."""
    prepared = _prepare_alone(options, weights)
    if options.tokenizer and tokenizer:
        prepare_tokenizer(options.tokenizer)
    if options.draft_model:
        draft = _prepare_alone(EngineOptions(options.draft_model, language_model_only=True), weights)
        prepared = prepared._replace(draft=draft.spec)
    for task, name in wanted_encoders(options).items():
        _, prepared.encoders[task] = prepare_encoder(name, task, weights=weights)
    return prepared


def _prepare_alone(options: EngineOptions, weights: bool) -> PreparedModel:
    read_spec = partial(runnable_spec, options)
    try:
        folder = prepare(
            options.model, options.revision, weights=weights, tokenizer=not options.tokenizer, check_config=read_spec
        )
        spec = read_spec(folder)
    except OnlyEncodes as error:
        _, encoder = prepare_encoder(options.model_name, error.task, options.revision, weights=weights)
        return PreparedModel(
            encoder.model, error.task, has_tokenizer=True, vision=None, draft=None, encoders={error.task: encoder}
        )
    tower = wanted_tower(options, folder, weights=weights)
    has_tokenizer = bool(options.tokenizer) or any((folder / name).exists() for name in VOCABULARY_FILES)
    return PreparedModel(spec, None, has_tokenizer, tower.spec if tower else None, draft=None, encoders={})
