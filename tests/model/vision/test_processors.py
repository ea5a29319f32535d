import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

from latentserve.model.config import Config
from latentserve.model.vision.load import FAMILIES as READERS
from tests.model.vision.checkpoints import oracle_image_processor, picture

HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
QWEN_SIZE = {"shortest_edge": 65_536, "longest_edge": 16_777_216}
# The published models' settings, with the part of config.json that a processor reads.
PUBLISHED = {
    "idefics3": (
        {"scale_factor": 4, "vision_config": {"image_size": 512, "patch_size": 16}},
        HALVES | {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}, "resample": 1},
    ),
    "qwen3_vl": ({}, HALVES | {"size": QWEN_SIZE, "patch_size": 16, "merge_size": 2}),
    "gemma3": (
        {"vision_config": {"image_size": 896, "patch_size": 14}},
        HALVES | {"size": {"height": 896, "width": 896}, "resample": 2, "do_pan_and_scan": None},
    ),
    "gemma4": ({}, {"max_soft_tokens": 280, "do_normalize": False, "resample": 3}),
}
SIDES = st.integers(1, 40) | st.integers(1, 9000)


def processor_of(kind, **changes):
    config, published = PUBLISHED[kind]
    return READERS[kind](Config(kind, config), Config(kind, published | changes), 64).processor


def oracle_tiles(kind, image, **changes):
    """Return the bytes of each tile that transformers makes, [height, width, 3]."""
    unscaled = PUBLISHED[kind][1] | changes | {"do_rescale": False, "do_normalize": False}
    output = oracle_image_processor(kind, unscaled)([image], return_tensors="np")
    pixels = output["pixel_values"]
    if kind == "qwen3_vl":
        _, rows, columns = output["image_grid_thw"][0]
        first_frame = pixels.reshape(rows // 2, columns // 2, 2, 2, 3, 2, 16, 16)[:, :, :, :, :, 0]
        return [first_frame.transpose(0, 2, 5, 1, 3, 6, 4).reshape(rows * 16, columns * 16, 3)]
    if kind == "gemma4":
        columns, rows = output["image_position_ids"][0].max(axis=0) + 1
        patches = pixels[0, : rows * columns].reshape(rows, columns, 16, 16, 3)
        return [patches.transpose(0, 2, 1, 3, 4).reshape(rows * 16, columns * 16, 3)]
    return list(pixels.reshape(-1, *pixels.shape[-3:]).transpose(0, 2, 3, 1))


def assert_same_pixels(kind, image, **changes):
    processor = processor_of(kind, **changes)
    layout, pixels = processor.patches(image)
    size = processor.patch_size
    expected = []
    for tile, whole in zip(layout.tiles, oracle_tiles(kind, image, **changes), strict=True):
        rows, columns = tile.coordinates(layout.merge_size).T
        expected.append(whole.reshape(tile.rows, size, tile.columns, size, 3)[rows, :, columns])
    assert np.array_equal(pixels, np.concatenate(expected).reshape(pixels.shape))
    assert layout.text.count(processor.image_token) == layout.num_embeddings


@pytest.mark.parametrize("size", [(641, 333), (3, 500)])
@pytest.mark.parametrize("kind", PUBLISHED)
def test_the_pixels_are_those_of_transformers(kind, size):
    assert_same_pixels(kind, picture(*size))


@pytest.mark.parametrize(
    "kind, changes",
    [
        ("idefics3", {"do_image_splitting": False}),
        ("idefics3", {"size": {"longest_edge": 300}}),
        ("idefics3", {"size": {"longest_edge": 700}, "resample": 2}),
        ("qwen3_vl", {"min_pixels": 1024, "max_pixels": 50_000}),
        ("gemma4", {"max_soft_tokens": 70}),
    ],
)
def test_changed_settings_are_followed(kind, changes):
    assert_same_pixels(kind, picture(641, 533), **changes)


@settings(max_examples=150)
@given(SIDES, SIDES)
@example(4032, 3024)
@example(9000, 1)
def test_the_size_alone_gives_transformers_counts(width, height):
    gemma4 = processor_of("gemma4").layout(width, height).tiles[0]
    assert (16 * gemma4.rows, 16 * gemma4.columns) == get_aspect_ratio_preserving_size(height, width, 16, 2520, 3)
    idefics3 = oracle_image_processor("idefics3", PUBLISHED["idefics3"][1])
    assert (
        len(processor_of("idefics3").layout(width, height).tiles)
        == idefics3.get_number_of_image_patches(height, width)[0]
    )
    if max(width, height) <= 200 * min(width, height):
        qwen = oracle_image_processor("qwen3_vl", PUBLISHED["qwen3_vl"][1])
        assert processor_of("qwen3_vl").layout(width, height).num_patches == qwen.get_number_of_image_patches(
            height, width
        )


def test_qwen_refuses_a_sliver():
    with pytest.raises(ValueError, match="201 by 1 pixels, and this model takes an aspect ratio of 200 at most"):
        processor_of("qwen3_vl").layout(201, 1)


def test_each_embedding_knows_its_part_of_the_picture():
    layout = processor_of("qwen3_vl", min_pixels=1).layout(128, 64)
    assert layout.positions()[[0, 3, 5]].tolist() == [[0, 0, 0], [0, 0, 3], [0, 1, 1]]
    assert layout.boxes()[5].tolist() == [0.25, 0.5, 0.5, 1]
    boxes = processor_of("idefics3").layout(2000, 1000).boxes()  # 4 by 2 tiles, and then the whole
    assert boxes[5 * 64 + 1].tolist() == [9 / 32, 0.5, 10 / 32, 9 / 16]
    assert boxes[-1].tolist() == [7 / 8, 7 / 8, 1, 1]
