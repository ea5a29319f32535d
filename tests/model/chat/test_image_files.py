"""Pictures as phones and editors save them, and files that are damaged or too large."""

import io
import struct

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps
from PIL import ImageFile as PillowFile

from latentserve.model.chat.image_files import ImageError, ImageFile
from tests.model.image_files import png_claiming, saved
from tests.model.vision.checkpoints import picture

RED = [255, 0, 0]
WHITE = [255, 255, 255]


def pixels(data):
    file = ImageFile.open(data)
    image = file.decode()
    assert (image.mode, image.size) == ("RGB", file.size)
    return np.asarray(image).tolist()


def exif(orientation):
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = orientation
    return tags


def test_a_photo_that_was_taken_upright_is_turned_clockwise():
    row = Image.fromarray(np.array([[RED, WHITE]], np.uint8))
    assert pixels(saved(row, exif=exif(6))) == [[RED], [WHITE]]


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_every_exif_orientation(format, orientation):
    data = saved(picture(5, 3), format, exif=exif(orientation))
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data)))).tolist()
    assert pixels(data) == expected
    assert np.asarray(ImageFile.from_pillow(Image.open(io.BytesIO(data))).decode()).tolist() == expected


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("junk", [b"Exif\0\0junk", b"Exif\0\0II*\0\xff\xff\0\0"])
def test_damaged_exif_data_is_ignored(junk):
    assert pixels(saved(picture(5, 3), exif=junk)) == np.asarray(picture(5, 3)).tolist()


def test_what_is_transparent_is_white():
    rgba = Image.fromarray(np.array([[[255, 0, 0, 255], [0, 0, 0, 0], [0, 0, 0, 51]]], np.uint8))
    expected = [[RED, WHITE, [204, 204, 204]]]
    assert pixels(saved(rgba)) == expected
    assert pixels(saved(rgba, "WEBP", lossless=True)) == expected
    assert pixels(saved(rgba.convert("LA"))) == [[[76, 76, 76], WHITE, [204, 204, 204]]]


@pytest.mark.parametrize("format", ["PNG", "GIF"])
def test_a_palette_with_a_transparent_entry(format):
    image = Image.frombytes("P", (2, 1), bytes([0, 1]))
    image.putpalette([*RED, 0, 0, 255])
    assert pixels(saved(image, format)) == [[RED, [0, 0, 255]]]
    assert pixels(saved(image, format, transparency=1)) == [[RED, WHITE]]


def test_cmyk():
    (row, *_) = pixels(saved(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG", quality=100))
    assert row[0] == pytest.approx(RED, abs=2)


def test_sixteen_bits_keep_their_shades():
    grey = Image.fromarray(np.array([[0, 0x4040, 0xFFFF]], np.uint16))
    assert pixels(saved(grey)) == [[[0, 0, 0], [64, 64, 64], WHITE]]
    assert pixels(saved(grey, transparency=0)) == [[WHITE, [64, 64, 64], WHITE]]
    assert pixels(png_claiming(1, 1, depth=16, row=struct.pack(">3H", 0xFFFF, 0x4040, 0))) == [[[255, 64, 0]]]


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP"])
def test_an_animation_gives_its_first_frame(format):
    first, second = (Image.new("RGB", (1, 1), colour) for colour in ("red", "blue"))
    assert pixels(saved(first, format, save_all=True, append_images=[second], lossless=True)) == [[RED]]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [(40_000, 25_000), (10_000, 10_000), (8193, 6144), (32_769, 1)])
def test_too_many_pixels_are_refused_from_the_header(size, monkeypatch):
    monkeypatch.setattr(PillowFile.ImageFile, "load_prepare", lambda _: pytest.fail("pixels were allocated"))
    with pytest.raises(ImageError, match="50,331,648"):
        ImageFile.open(png_claiming(*size))
    assert ImageFile.open(png_claiming(8192, 6144)).size == (8192, 6144)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF", "BMP"])
def test_a_file_that_is_cut_short_is_damaged(format):
    data = saved(picture(64, 64), format)
    with pytest.raises(ImageError, match="It is damaged"):
        ImageFile.open(data[: len(data) * 2 // 3]).decode()


@pytest.mark.parametrize("format", ["TIFF", "ICO", "PDF", "EPS"])
def test_other_formats_are_refused(format):
    with pytest.raises(ImageError, match="JPEG, PNG, WebP, GIF, BMP"):
        ImageFile.open(saved(picture(16, 16), format))
