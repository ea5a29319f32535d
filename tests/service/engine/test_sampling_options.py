"""A sampling option is declared once, and validation, the HTTP API and the sampler's tensors all follow."""

import math
from dataclasses import fields

import pydantic
import pytest

from latentserve.kernels.operands import Samplers
from latentserve.service.api.core.fields import GenerationFields
from latentserve.service.engine.request import SAMPLING_OPTIONS, Request, RequestError, Sampling

RANGES = {
    "temperature": (0, 1000),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.001, 1000),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
}


@pytest.mark.parametrize("name", RANGES)
def test_the_engine_and_the_api_take_an_options_range_and_nothing_past_it(new_engine, name):
    engine = new_engine()
    low, high = RANGES[name]
    for value in (low, high):
        sampling = GenerationFields(**{name: value}).sampling({})
        assert getattr(sampling, name) == value
        engine.check(Request([5], sampling=sampling))
    for value in (math.nextafter(low, -math.inf), math.nextafter(high, math.inf)):
        with pytest.raises(pydantic.ValidationError, match=name):
            GenerationFields(**{name: value})
        with pytest.raises(RequestError, match=name):
            engine.check(Request([5], sampling=Sampling(**{name: value})))


def test_the_sampler_kernel_takes_every_option():
    assert SAMPLING_OPTIONS.keys() <= {field.name for field in fields(Samplers)}
