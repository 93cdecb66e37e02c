"""One image: from a file or an array to the size and channels that a network takes."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import IO

import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageOps

from jaxossl.errors import InputError
from jaxossl.storage import storable

MAX_PIXELS = 120_000_000
# Pillow also opens EPS, by running Ghostscript on it, whatever the file is called.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000", "HEIF")


@storable
@dataclass(frozen=True)
class ImageFormat:
    """What every image becomes.

    Attributes:
        size: Height and width in pixels.
        channels: 1 for grey, 3 for colour.
        crop: The central share of the shorter side to keep. None squashes the whole image.
    """

    size: int
    channels: int
    crop: float | None = None

    def __post_init__(self) -> None:
        if not 1 <= self.size <= 4096:
            raise InputError(f"image_size is {self.size}. Give a size from 1 to 4096 pixels.")
        if self.channels not in (1, 3):
            raise InputError(f"channels is {self.channels}. Give 1 for grey or 3 for colour.")
        if self.crop is not None and not 0 < self.crop <= 1:
            raise InputError(f"crop is {self.crop}. Give a share above 0 and at most 1.")

    @property
    def shape(self) -> tuple[int, int, int]:
        return (self.size, self.size, self.channels)


def open_header(file: str | IO[bytes]) -> Image.Image:
    """Open an image without decoding it, and refuse it if it has too many pixels."""
    limit = f"the limit is {MAX_PIXELS:,} pixels. Scale it down"
    try:
        image = Image.open(file, formats=_available_formats())
    except Image.DecompressionBombError:
        raise ValueError(f"too large; {limit}") from None
    except Image.UnidentifiedImageError:
        raise ValueError("damaged, or in an unsupported format. Save it as JPEG or PNG") from None
    if image.width * image.height > MAX_PIXELS:
        image.close()
        raise ValueError(f"too large at {image.width} x {image.height}; {limit}")
    return image


@functools.cache
def _available_formats() -> tuple[str, ...]:
    Image.init()
    return tuple(name for name in _FORMATS if name in Image.OPEN)


def decode(file: str | IO[bytes]) -> Image.Image:
    """The image as a viewer shows it: upright, in 8-bit grey or RGB."""
    with open_header(file) as image:
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        return flatten(image)


def flatten(image: Image.Image) -> Image.Image:
    """Any mode to 8-bit grey or RGB, with white behind what is transparent."""
    if image.mode.startswith("I") or image.mode == "F":
        # Pillow's own conversion clips at 255, which turns a 16-bit image white.
        pixels = np.asarray(image)
        white = white_level([pixels]) if image.mode == "F" else 65535
        return Image.fromarray(to_uint8(pixels, white))
    mode = "RGB" if is_colour(image) else "L"
    if image.has_transparency_data:
        backdrop = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(backdrop, image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def is_colour(image: Image.Image) -> bool:
    return image.mode not in ("1", "L", "LA", "F") and not image.mode.startswith("I")


def white_level(blocks: Iterable[np.ndarray]) -> int:
    """The value that stands for white in an array given in blocks, if its range leaves no doubt."""
    low, high, whole, floats = np.inf, -np.inf, True, False
    for block in blocks:
        low, high = np.minimum(low, block.min()), np.maximum(high, block.max())
        floats = block.dtype.kind == "f"
        whole = whole and (not floats or np.array_equal(block, np.rint(block)))
    if floats and low >= -1e-3 and high <= 1 + 1e-3:
        return 1
    if whole and low >= 0 and high <= 255:
        return 255
    found = "hold NaN" if np.isnan(high) else f"run from {low:g} to {high:g}"
    raise ValueError(f"pixels {found}. Give uint8, or floats from 0 to 1 with no normalisation")


def to_uint8(pixels: np.ndarray, white: int) -> UInt8[np.ndarray, "..."]:
    if white == 255:
        return pixels.astype(np.uint8, copy=False)
    return np.rint(pixels.astype(np.float32) * (255 / white)).clip(0, 255).astype(np.uint8)


def conform(image: Image.Image, format: ImageFormat) -> UInt8[np.ndarray, "size size channels"]:
    """Resize a grey or RGB image, and give it the format's channels."""
    size = (format.size, format.size)
    if format.channels == 1 and image.mode != "L":
        image = image.convert("L")
    if image.size != size:
        box = None if format.crop is None else _central_box(image.size, format.size, format.crop)
        # The gap first averages blocks of a photo that shrinks sixfold or more, which is faster.
        image = image.resize(size, Image.Resampling.BICUBIC, box, reducing_gap=3.0)
    return np.broadcast_to(np.atleast_3d(np.asarray(image)), format.shape)


def _central_box(
    sides: tuple[int, int], size: int, crop: float
) -> tuple[float, float, float, float]:
    """The region kept by scaling the shorter side to size / crop, then cutting out the centre."""
    spans = []
    for side in sides:
        scaled = round(size / crop) * side // min(sides)
        start = (scaled - size) // 2
        spans.append((start * side / scaled, (start + size) * side / scaled))
    (left, right), (top, bottom) = spans
    return left, top, right, bottom


def from_pixels(pixels: UInt8[np.ndarray, "height width channels"]) -> Image.Image:
    return flatten(Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels))
