"""Image files as clients send them: reading the header, checking the limits, and decoding to upright RGB with Pillow.

`ImageFile.open` reads only the header, so an image that is too large costs no memory for its pixels.
"""

import hashlib
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

FORMATS = ("JPEG", "PNG", "WebP", "GIF", "BMP")  # Pillow's other decoders are never given a client's bytes
MAX_PIXELS = 8192 * 6144  # a phone's 50 megapixels
MAX_SIDE = 32_768  # a resampling filter's table grows with the side, whatever the area
DECODE_BYTES_PER_PIXEL = 8  # Pillow keeps a pixel in four bytes, and rotating or converting makes one copy

# What turns an image upright, by its EXIF orientation. From 5 on, the width and the height change places.
TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
SIDEWAYS = (5, 6, 7, 8)


class ImageError(ValueError):
    """An image cannot be shown to the model. The message says why, and calls the image "it"."""


@dataclass(frozen=True, eq=False)
class ImageFile:
    """An image whose header has been read, and whose pixels have not."""

    data: bytes = field(repr=False)
    digest: bytes  # of the file's bytes
    size: tuple[int, int]  # the width and the height, once it is upright
    orientation: int

    @classmethod
    def open(cls, data: bytes) -> "ImageFile":
        """Read a file's header. Raises `ImageError` if it is no image of `FORMATS`, or is past a limit."""
        with _reading(), _open(data) as image:
            width, height = image.size
            _check_size(width, height)
            orientation = _orientation(image)
        size = (height, width) if orientation in SIDEWAYS else (width, height)
        return cls(data, hashlib.sha256(data).digest(), size, orientation)

    @classmethod
    def from_pillow(cls, image: Image.Image) -> "ImageFile":
        """Return the file of an image that the caller has opened or made."""
        _check_size(*image.size)
        file = io.BytesIO()
        with _reading():
            _to_rgb(ImageOps.exif_transpose(image)).save(file, "BMP")
        return cls.open(file.getvalue())

    @property
    def decode_bytes(self) -> int:
        """An estimate of the memory that `decode` takes."""
        width, height = self.size
        return DECODE_BYTES_PER_PIXEL * width * height

    def decode(self) -> Image.Image:
        """Return the first frame, upright and in RGB. Raises `ImageError` if the file is damaged."""
        with _reading():
            image: Image.Image = _open(self.data)
            image.load()
            image = _to_rgb(image)
            return image.transpose(TRANSPOSES[self.orientation]) if self.orientation in TRANSPOSES else image


def _open(data: bytes) -> Image.Image:
    return Image.open(io.BytesIO(data), formats=[name.upper() for name in FORMATS])


@contextmanager
def _reading() -> Iterator[None]:
    """Turn Pillow's errors into `ImageError`."""
    try:
        yield
    except ImageError:
        raise
    except Image.DecompressionBombError as error:
        raise ImageError(f"It has over {MAX_PIXELS:,} pixels, which is the limit. Scale it down.") from error
    except UnidentifiedImageError as error:
        raise ImageError(f"It is damaged, or is in none of the formats {', '.join(FORMATS)}.") from error
    except Exception as error:  # a decoder fails on a damaged file in many ways
        raise ImageError(f"It is damaged: {str(error).rstrip('.') or type(error).__name__}.") from error


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        limits = f"the limits are {MAX_PIXELS:,} in all and {MAX_SIDE:,} on a side"
        raise ImageError(f"It has {width:,} by {height:,} pixels, and {limits}. Scale it down.")


def _orientation(image: Image.Image) -> int:
    """Return the EXIF orientation in the header. As in a browser, damaged EXIF data leaves an image as it is."""
    try:
        # A PNG's own `getexif` would decode the pixels, to look for EXIF data after them.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except Exception:
        return 1
    return orientation if isinstance(orientation, int) else 1


def _to_rgb(image: Image.Image) -> Image.Image:
    """Convert any mode to RGB. What is transparent is laid over white, as in vLLM."""
    if image.mode.startswith("I;16"):
        image = _to_eight_bits(image)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    with_alpha = image if image.mode == "RGBA" else image.convert("RGBA")
    background = Image.new("RGB", image.size, "white")
    background.paste(with_alpha, mask=with_alpha)
    return background


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Keep the high byte of 16-bit grey. Pillow's own conversion clips, which turns nearly every pixel white."""
    values = np.asarray(image)
    grey = (values >> 8).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)
