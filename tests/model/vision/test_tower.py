from dataclasses import replace

import pytest
import torch

from tests.conftest import shared_backend
from tests.model.steps import assert_near
from tests.model.vision.checkpoints import FAMILIES, oracle_image_logprobs, picture
from tests.model.vision.steps import encode, image_logprobs, load_tower


@pytest.mark.parametrize("name", ["reference", "cpu"])
@pytest.mark.parametrize("kind", FAMILIES)
def test_a_prompt_with_two_images_matches_transformers(vision_checkpoint, kind, name):
    folder = vision_checkpoint(kind)
    marker = FAMILIES[kind].marker
    text = f"The capital\n{marker}\nof France{marker} is Paris"
    images = [picture(53, 37), picture(17, 90, seed=1)]
    expected_ids, expected = oracle_image_logprobs(folder, kind, text, images)
    ids, logprobs = image_logprobs(folder, load_tower(folder, shared_backend(name)), text, images)
    assert ids == expected_ids
    assert_near(logprobs, expected)


@pytest.mark.parametrize("kind", ["qwen3_5", "gemma3", "gemma4"])
def test_triton_gives_the_references_embeddings(vision_checkpoint, kind):
    embeddings = []
    for name in ("reference", "triton"):
        tower = load_tower(vision_checkpoint(kind), shared_backend(name))
        if kind == "gemma4":  # the interpreter is slow
            tower.spec = replace(tower.spec, processor=replace(tower.spec.processor, max_tokens=2))
        embeddings.append(encode(tower, picture(24, 16)).cpu())
    assert_near(*embeddings)


@pytest.mark.parametrize("kind, quantization", [("idefics3", None), ("qwen3_vl", "int8"), ("gemma4", None)])
def test_the_bits_do_not_depend_on_the_pieces_or_the_threads(vision_checkpoint, kind, quantization):
    image = picture(53, 37)
    tower = load_tower(vision_checkpoint(kind), shared_backend("cpu", "bfloat16", quantization=quantization))
    whole = encode(tower, image, chunk_size=1000)
    alone = load_tower(vision_checkpoint(kind), shared_backend("cpu", "bfloat16", quantization=quantization, threads=1))
    for chunk_size in (7, 32, None):
        assert torch.equal(encode(alone, image, chunk_size), whole)
