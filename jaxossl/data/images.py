"""One image: from a file or an array to the size and channels that a network takes."""

import math
import os
from dataclasses import dataclass

import numpy as np
from jaxtyping import UInt8
from PIL import Image

from jaxossl.data import decoding, levels
from jaxossl.data.decoding import Decoded, is_colour
from jaxossl.data.levels import EIGHT_BITS, SIXTEEN_BITS, Levels, Values
from jaxossl.data.transparency import on_backdrop, on_contrasting_backdrop
from jaxossl.errors import InputError
from jaxossl.storage import storable

PADDING = (124, 116, 104)  # ImageNet's mean colour, which most backbones see as zero


@storable
@dataclass(frozen=True)
class ImageFormat:
    """What every image becomes. The defaults are those of the papers' protocols.

    Attributes:
        size: Height and width in pixels.
        channels: 1 for grey, 3 for colour.
        crop: The central share of the shorter side to keep. None keeps the whole image.
        pad: Whether the whole image is squashed only halfway to a square, and then padded.
        adaptive: Whether deep pixels follow `levels`, and the backdrop of transparent parts
            follows the content. Otherwise 16-bit white is 65,535, and the backdrop is white.
        levels: The values of black and white in the training images. None stretches each deep
            image by itself, unless its scale is evident.
        least_contrast: The narrowest range of values in a deep training image.
    """

    size: int
    channels: int
    crop: float | None = None
    pad: bool = False
    adaptive: bool = False
    levels: Levels | None = None
    least_contrast: float = 0.0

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


AS_SEEN = ImageFormat(1, 3, adaptive=True)  # for `flatten`, where there is no model to go by


def decode(file: decoding.File) -> Image.Image:
    """The image upright, in 8-bit grey or RGB, as a format that is not adaptive reads it."""
    return flatten(decoding.read(file, deep_colour=False))


def viewable(image: Image.Image) -> Image.Image:
    """An opened image for people to look at: upright, in 8 bits, and with its content visible."""
    return flatten(from_array(pixels_of(image)), AS_SEEN)


def pixels_of(image: Image.Image) -> np.ndarray:
    """An opened image as an upright array (H, W, C), with its depth and its transparency."""
    if decoding.is_deep(image) and is_colour(image) and (file := getattr(image, "filename", "")):
        return np.asarray(decoding.read(os.fspath(file)))  # Pillow would drop the low bytes
    image = decoding.upright(image)
    if not decoding.is_deep(image):
        opaque = "RGB" if is_colour(image) else "L"
        image = image.convert("RGBA" if image.has_transparency_data else opaque)
    return np.atleast_3d(np.asarray(image))


def flatten(
    image: Decoded, format: ImageFormat | None = None, values: Values | None = None
) -> Image.Image:
    """Any depth and mode to 8-bit grey or RGB, with a backdrop behind what is transparent.

    Args:
        values: Those of the whole array that a deep image comes from, which has one scale.

    Raises:
        ValueError: If the pixels are on another scale than the format's.
    """
    if isinstance(image, np.ndarray) or decoding.is_deep(image):
        image = _as_image(in_8_bits(np.atleast_3d(np.asarray(image)), format, values))
    elif format and format.levels and format.levels not in levels.FULL_SCALES:
        pixels = pixels_of(image)
        if not levels.holds_8_bits(pixels[..., :3], format.levels):
            raise ValueError(f"pixels have 8 bits, {levels.mismatch(format.levels)}")
        image = _as_image(in_8_bits(pixels.astype(np.uint16), format, None))
    mode = "RGB" if is_colour(image) else "L"
    if image.has_transparency_data:
        adaptive = format and format.adaptive
        image = on_contrasting_backdrop(image) if adaptive else on_backdrop(image, 255)
    return image if image.mode == mode else image.convert(mode)


def in_8_bits(pixels: np.ndarray, format: ImageFormat | None, values: Values | None) -> np.ndarray:
    """Deep pixels (..., C) as uint8. For an adaptive format without levels, give one image."""
    if format is None or not format.adaptive:
        in_file = values is None and pixels.dtype.kind != "f"
        fixed = SIXTEEN_BITS if in_file else fixed_levels(pixels, values or Values.of([pixels]))
        return levels.to_uint8(pixels, fixed)

    colours, alpha = pixels[..., :3], pixels[..., 3:]
    values = values or Values.of([colours])
    if values.low > values.high:
        raise ValueError("every pixel is NaN or infinite")
    if format.levels:
        chosen = levels.levels_for(values, format.levels)
    else:
        own = Values.of([colours])
        is_8_bits = values.widened or values.usual_levels() == EIGHT_BITS
        shared = is_8_bits and (values.whole or not values.is_narrow())
        chosen = levels.fit_levels([values if shared else own], [levels.solid_extent(colours)])
    opacity = levels.to_uint8(alpha, (0, float(alpha.max(initial=0)) or 1))
    return np.concatenate([levels.to_uint8(colours, chosen), opacity], axis=-1)


def fixed_levels(pixels: np.ndarray, values: Values) -> Levels:
    """The levels of an array in a format that is not adaptive."""
    if found := SIXTEEN_BITS if pixels.dtype == np.uint16 else values.usual_levels():
        return found
    raise ValueError(f"pixels run {values}, {levels.mismatch(EIGHT_BITS)}")


def conform(image: Image.Image, format: ImageFormat) -> UInt8[np.ndarray, "size size channels"]:
    """Resize a grey or RGB image, and give it the format's channels."""
    size = (format.size, format.size)
    if format.channels == 1 and image.mode != "L":
        image = image.convert("L")
    if image.size != size:
        box = None if format.crop is None else _central_box(image.size, format.size, format.crop)
        sides = _half_squashed(image.size, format.size) if format.pad else size
        # The gap first averages blocks of a photo that shrinks sixfold or more, which is faster.
        image = image.resize(sides, Image.Resampling.BICUBIC, box, reducing_gap=3.0)
    if image.size != size:
        square = Image.new("RGB", size, PADDING).convert("RGB" if format.channels == 3 else "L")
        square.paste(image, ((format.size - image.width) // 2, (format.size - image.height) // 2))
        image = square
    return np.broadcast_to(np.atleast_3d(np.asarray(image)), format.shape)


def _half_squashed(sides: tuple[int, int], size: int) -> tuple[int, int]:
    """The sides at the square root of their ratio. Padding alone would leave few pixels."""
    width, height = (max(1, round(size * math.sqrt(side / max(sides)))) for side in sides)
    return width, height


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


def from_array(pixels: np.ndarray) -> Decoded:
    """An array (H, W, C) in the form that a file of the same pixels is decoded to."""
    return _as_image(pixels) if pixels.dtype == np.uint8 else pixels


def from_pixels(pixels: UInt8[np.ndarray, "height width channels"]) -> Image.Image:
    return flatten(_as_image(pixels))


def _as_image(pixels: UInt8[np.ndarray, "height width channels"]) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
