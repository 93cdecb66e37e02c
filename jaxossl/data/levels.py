"""Deep pixels, which are those of any type but uint8: which values stand for black and white."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import UInt8

Levels = tuple[float, float]  # the values of black and of white
Extent = tuple[float, float]  # the least and the greatest value
EIGHT_BITS, SIXTEEN_BITS, UNIT = (0, 255), (0, 65535), (0, 1)
SENSOR_DEPTHS = ((0, 1023), (0, 4095), (0, 16383))
# An 8-bit image shows the same as a deep one only where that uses the whole of a known scale.
FULL_SCALES = (UNIT, EIGHT_BITS, *SENSOR_DEPTHS, SIXTEEN_BITS)
NARROW = 64  # whole numbers that span less use under a quarter of 8 bits


@dataclass(frozen=True)
class Values:
    """What the numbers of an image, or of an array of images, say about their scale.

    Attributes:
        widened: Whether all are nearly 8-bit values spread over 16 bits, or over 0 to 1.
    """

    low: float
    high: float
    floats: bool
    whole: bool
    widened: bool

    @classmethod
    def of(cls, blocks: Iterable[np.ndarray]) -> "Values":
        """NaN and infinity, which mark missing pixels, are left out."""
        low, high, floats, whole, widened = math.inf, -math.inf, False, True, True
        for block in blocks:
            if floats := block.dtype.kind == "f":
                block = block[np.isfinite(block)].astype(np.promote_types(block.dtype, np.float32))
            if block.size:
                low, high = min(low, float(block.min())), max(high, float(block.max()))
                whole = whole and (not floats or _all_whole(block))
                step = 1 / 255 if high <= 1 else 257
                widened = widened and 0 <= low <= high <= 65535 and _all_whole(block / step, 1e-3)
        return cls(low, high, floats, whole, widened)

    def __str__(self) -> str:
        return f"from {self.low:g} to {self.high:g}"

    def usual_levels(self) -> Levels | None:
        """For floats from 0 to 1, and for whole numbers from 0 to 255."""
        if self.floats and self.low >= -1e-3 and self.high <= 1 + 1e-3:
            return UNIT
        return EIGHT_BITS if self.whole and self.low >= 0 and self.high <= 255 else None

    def evident_levels(self) -> Levels | None:
        """Those, or 16 bits that no shallower sensor gives, unless they would show nothing."""
        uses_16_bits = self.widened or (self.high >= 2**14 and self.high - self.low >= 2**13)
        is_16_bits = self.whole and self.low >= 0 and self.high <= 65535 and uses_16_bits
        if (usual := self.usual_levels()) == UNIT:
            is_faint = self.high - self.low < 1 / 32 and self.low < self.high and not self.widened
            return None if is_faint else UNIT
        return usual or (SIXTEEN_BITS if is_16_bits else None)

    def is_narrow(self) -> bool:
        """Whether they pass for 8-bit values, but would show little or nothing as such."""
        if self.usual_levels() == EIGHT_BITS:
            return 0 < self.high - self.low < NARROW
        return self.widened and 0 < self.high - self.low < 0.5 / 255

    def scale(self) -> str:
        """Equal for arrays whose images are read alike."""
        return f"{self.evident_levels()} {self.widened}" + f" {self}" * self.is_narrow()


def _all_whole(values: np.ndarray, tolerance: float = 0) -> bool:
    return bool((np.abs(values - np.rint(values)) <= tolerance).all())


def to_uint8(pixels: np.ndarray, levels: Levels) -> UInt8[np.ndarray, "..."]:
    """Values beyond the levels are clipped, and NaN is black."""
    black, white = levels
    if pixels.dtype == np.uint8:
        return pixels
    # A narrow band far from 0 needs more digits than float32 has.
    with np.errstate(over="ignore"):
        shifted = pixels.astype(np.float64) - black if black else pixels.astype(np.float32)
        scaled = np.nan_to_num(shifted * (255 / (white - black)), copy=False)
    return np.rint(scaled).clip(0, 255).astype(np.uint8)


def solid_extent(pixels: np.ndarray) -> Extent:
    """The extent of one image (H, W, C) without its hot and dead pixels, and its lone markers.

    A marker, such as -9999 for "no data", is one value that lies far from all the others.
    """
    pixels = pixels.astype(np.float32)
    pixels[~np.isfinite(pixels)] = np.nan
    # Evenly spread samples tell a marker as well as all pixels do.
    distinct = np.unique(pixels.ravel()[:: 1 + pixels.size // 2**16])
    distinct = distinct[~np.isnan(distinct)].astype(float)
    if len(distinct) > 8:
        far = 4 * np.ptp(np.quantile(distinct[1:-1], [0.1, 0.9]))
        for end, next_in in (distinct[:2], distinct[:-3:-1]):
            if abs(end - next_in) > far:
                pixels[pixels == end] = np.nan
    # A value counts if a block of 2 x 2 pixels reaches it.
    corners = pixels[1:, 1:], pixels[1:, :-1], pixels[:-1, 1:], pixels[:-1, :-1]
    low, high = (
        float(overall.reduce(pair(pair(*corners[:2]), pair(*corners[2:])), None, initial=np.nan))
        for overall, pair in ((np.fmin, np.maximum), (np.fmax, np.minimum))
    )
    return min(low, high), max(low, high)


def fit_levels(found: Sequence[Values], extents: Sequence[Extent], stretch: bool = True) -> Levels:
    """One scale for images with these values and solid extents: a known one if they fill it.

    Without `stretch`, narrow values stay on the 8-bit scale that they pass for.
    """
    found = [values for values in found if values.low <= values.high]
    if not found:
        return EIGHT_BITS
    every = Values(
        min(values.low for values in found),
        max(values.high for values in found),
        *(all(getattr(v, flag) for v in found) for flag in ("floats", "whole", "widened")),
    )
    black, white = every.low, every.high
    if stretch and every.is_narrow():
        if every.whole:
            return _rounded_outwards(black, white)
        every = replace(every, widened=False)
    if solid := [extent for extent in extents if not math.isnan(extent[0])]:
        # Thin lines and the rare bright image may reach as far again as the bulk of the data.
        lows, highs = zip(*solid, strict=True)
        low, high = float(np.quantile(lows, 0.05)), float(np.quantile(highs, 0.95))
        if high > low:
            black, white = max(black, 2 * low - high), min(white, 2 * high - low)

    evident = every.evident_levels()
    if evident and (every.widened or evident == EIGHT_BITS or white - black >= evident[1] / 4):
        return evident
    # Files of different scales can still be read together if each one's is evident.
    each = {values.evident_levels() for values in found}
    if None not in each and UNIT in each and not every.whole and every.high > 1 + 1e-3:
        return EIGHT_BITS
    for depth in SENSOR_DEPTHS:
        if black >= 0 and 0.9 * depth[1] <= white - black and white <= depth[1]:
            return depth
    return _rounded_outwards(black, white)


def _rounded_outwards(black: float, white: float) -> Levels:
    """So that a few more images seldom change the scale and void the caches."""
    step = 2.0 ** math.floor(math.log2((white - black or abs(white) or 1) / 8))
    return math.floor(black / step) * step, (math.floor(white / step) + 1) * step


def levels_for(values: Values, trained: Levels) -> Levels:
    """How to read a deep image for a model with the `trained` levels.

    Raises:
        ValueError: If the image is on another scale, and there is no certain conversion.
    """
    evident, white = values.evident_levels(), trained[1]
    if trained not in (UNIT, EIGHT_BITS):
        return UNIT if evident == UNIT and trained in FULL_SCALES else trained
    if evident:
        return evident
    if white / 8 <= values.high <= 2 * white and values.low >= -white / 4:
        return trained
    raise ValueError(f"pixels run {values}, {mismatch(trained)}")


def holds_8_bits(pixels: np.ndarray, trained: Levels) -> bool:
    """Whether 8-bit pixels are the numbers that narrow levels were fitted to, in another type."""
    black, white = trained
    is_narrow = black >= 0 and white > 1 and white - black <= NARROW * 5 / 4  # as they are rounded
    return is_narrow and bool(black <= pixels.min() and pixels.max() <= white)


def is_out_of_range(extent: Extent, trained: Levels) -> bool:
    """Whether an image lies wholly beyond the levels, or reaches far past them."""
    (low, high), (black, white) = extent, trained
    reach = 2 * (white - black)
    return low > white or high < black or high > white + reach or low < black - reach


def mismatch(trained: Levels) -> str:
    """The end of a message about pixels on another scale."""
    if trained in (UNIT, EIGHT_BITS):
        return (
            "but the model takes ordinary images. Give 8-bit ones, or floats from 0 to 1 with no "
            "normalisation"
        )
    return (
        f"but the model takes values from {trained[0]:g} to {trained[1]:g}. "
        "Give images on the scale of its training images"
    )
