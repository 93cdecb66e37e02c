"""One scale for a set of deep images: fitting it, and checking new images against it."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxossl.data import levels
from jaxossl.data.images import ImageFormat
from jaxossl.data.levels import EIGHT_BITS, UNIT, Extent, Levels, Values
from jaxossl.data.listing import Listing
from jaxossl.errors import InputError
from jaxossl.threads import map_ahead, worker_count

FITTED_ON, CHECKED_ON = 128, 32  # images of each set
FAINTER = 6  # times less contrast than any training image: 10 bits for 12 pass, 8 for 12 do not


class DeepImage(NamedTuple):
    position: int
    values: Values
    extent: Extent


def deep_sample(source: Listing, count: int = FITTED_ON) -> list[DeepImage]:
    """The deep images among `count` that are drawn in the same way every time."""

    def measure(position: int) -> DeepImage | None:
        pixels = source.stores[source.store_ids[position]].deep_pixels(source.rows[position])
        if pixels is None:
            return None
        colours = pixels[..., :3]
        return DeepImage(position, Values.of([colours]), levels.solid_extent(colours))

    # Not at even steps, which could fall in with classes that take turns.
    drawn = np.random.RandomState(0).permutation(len(source))[:count]
    return [found for found in map_ahead(measure, sorted(drawn), worker_count()) if found]


def with_levels(
    format: ImageFormat, labeled: Listing, pool: Listing | None = None, stretch: bool = True
) -> ImageFormat:
    """An adaptive `format` with the labeled images' scale, which those of the pool may widen.

    Args:
        stretch: False leaves narrow values on the 8-bit scale, for a run that was begun that way.
    """
    sample = deep_sample(labeled)
    if 2 * len(sample) < min(len(labeled), FITTED_ON):  # a few deep ones among ordinary images
        sample = []
    format = _fitted(format, sample, stretch)
    if pool is None or not (trained := _own_levels(format)):
        return format
    drawn = deep_sample(pool)
    # Dark labeled images beside an ordinary pool are ordinary too.
    narrow = [one for one in drawn if one.values.high - one.values.low < levels.NARROW]
    is_ordinary = len(narrow) < 0.9 * min(len(pool), FITTED_ON)
    if is_ordinary and (plain := _fitted(format, sample, stretch=False)).levels == EIGHT_BITS:
        return plain
    _check_sample(pool, drawn, format)
    # Stray images on another scale must not flatten all the rest.
    near = [one for one in drawn if not levels.is_out_of_range(one.extent, trained)]
    return _fitted(format, sample + near, stretch)


def check_scale(source: Listing, format: ImageFormat | None) -> None:
    """Refuse a set of which half is far off the format's scale. One frame may just be unusual."""
    if format and _own_levels(format):
        _check_sample(source, deep_sample(source, CHECKED_ON), format)


def _own_levels(format: ImageFormat) -> Levels | None:
    """None on the scales of ordinary images, where each one is converted or refused by itself."""
    return None if format.levels in (UNIT, EIGHT_BITS) else format.levels


def _fitted(format: ImageFormat, sample: list[DeepImage], stretch: bool) -> ImageFormat:
    found, extents = [one.values for one in sample], [one.extent for one in sample]
    fitted = levels.fit_levels(found, extents, stretch)
    format = replace(format, adaptive=True, levels=fitted)
    contrasts = [high - low for _, _, (low, high) in sample if low < high and _own_levels(format)]
    return replace(format, least_contrast=min(contrasts, default=0.0))


def _check_sample(source: Listing, sample: list[DeepImage], format: ImageFormat) -> None:
    trained = format.levels or EIGHT_BITS

    def is_off(image: DeepImage) -> bool:
        low, high = image.extent
        if not low < high or levels.levels_for(image.values, trained) != trained:
            return False  # blank on any scale, or converted
        lacks_normalisation = trained[0] < -0.25 and image.values.usual_levels() == UNIT
        is_signed = trained[0] >= 0 and low < -trained[1] / 8
        is_faint = FAINTER * (high - low) < format.least_contrast
        is_beyond = levels.is_out_of_range(image.extent, trained)
        return lacks_normalisation or is_signed or is_faint or is_beyond

    if (off := list(filter(is_off, sample))) and 2 * len(off) >= len(sample):
        raise InputError(
            f"The pixels of image {source.paths[off[0].position]} run {off[0].values}, "
            f"{levels.mismatch(trained)}."
        )
