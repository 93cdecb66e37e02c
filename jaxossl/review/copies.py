"""Copies of an image: exact, or saved again, or resized.

A trained network gives a whole class nearly the same features, so those are not used here.
Pairs are found by coarse pixels or a frozen backbone's embeddings, and confirmed on pixels.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int
from PIL import Image

from jaxossl.data import ImageFormat, ImageSet
from jaxossl.data.arrays import BLOCK_BYTES, read_rows
from jaxossl.data.images import conform, from_pixels
from jaxossl.review import likeness
from jaxossl.review.pictures import has_pixels, picture

SEARCH_SIDE, CONFIRM_SIDE = 8, 16
# Levels out of 255, in any one cell of the confirming grid. JPEG keeps colour less well.
MAX_BRIGHTNESS_CHANGE, MAX_COLOUR_CHANGE = 12, 32
MAX_NOISE = 0.05  # the root mean square change in brightness, as a share of the image's contrast
COPY_COSINE, CANDIDATE_COSINE = 0.98, 0.8  # of embeddings; a candidate needs its photos compared
MAX_DECODED_PAIRS = 200
Part = tuple[np.ndarray, Int[np.ndarray, " _rows"]]  # `ImageSet.images`, and some of its rows


@dataclass(frozen=True)
class Duplicate:
    """A test image, and its copy in the training set of the number `part`."""

    test_row: int
    part: int
    row: int
    exact: bool


def duplicates(test: ImageSet, training: Sequence[ImageSet]) -> list[Duplicate]:
    """The test images that the training sets hold too. With no pictures, only the exact ones."""
    found, photos = [], []
    parts = [(images.images, np.arange(len(images))) for images in training]
    for test_rows, part, rows, ours, theirs in _close_pairs(
        (test.images, np.arange(len(test))), parts
    ):
        # Embeddings of one image differ in their last digits from one batch to another.
        exact = np.isclose(ours, theirs, 0, 1e-4) if ours.ndim == 2 else ours == theirs
        exact = exact.reshape(len(rows), -1).all(axis=1)
        same = exact | _same_pixels(ours, theirs) if has_pixels(test) else exact
        pairs = [
            Duplicate(int(test_row), part, int(row), bool(is_exact))
            for test_row, row, is_exact in zip(test_rows, rows, exact, strict=True)
        ]
        found += [pairs[at] for at in np.flatnonzero(same)]
        if not has_pixels(test) and test.files:
            cosines = _cosines(ours, theirs)
            photos += [
                (cosines[at], pairs[at])
                for at in np.flatnonzero(~same & (cosines > CANDIDATE_COSINE))
            ]

    photos.sort(key=lambda photo: -photo[0])
    for _, pair in photos[:MAX_DECODED_PAIRS]:
        first, second = picture(test, pair.test_row), picture(training[pair.part], pair.row)
        if first and second and _same_pictures(first, second):
            found.append(pair)
    return sorted(found, key=lambda pair: pair.test_row)


def repeats(candidates: Part, seen: Sequence[Part]) -> Bool[np.ndarray, " candidates"]:
    """Which candidates are copies of an image in `seen`, or of an earlier candidate."""
    repeated = np.zeros(len(candidates[1]), bool)
    before = sum(len(rows) for _, rows in seen) + np.arange(len(repeated))
    for at, _, _, ours, theirs in _close_pairs(candidates, [*seen, candidates], before):
        same = _same_pixels(ours, theirs) if ours.ndim == 4 else _same_embeddings(ours, theirs)
        repeated[at] = same
    return repeated


def mean_colours(
    images: np.ndarray, rows: np.ndarray, side: int, mirror: bool
) -> Float[np.ndarray, "rows cells"]:
    """These images on a coarse grid. With `mirror`, an image and its flip give the same."""
    grids = []
    for block in _cut(images, rows):
        pixels = read_rows(images, block)
        views = (pixels, pixels[:, :, ::-1]) if mirror else (pixels,)
        grids.append(np.mean([_grid(view, side) for view in views], axis=0))
    return np.concatenate(grids)


def _close_pairs(
    queries: Part, parts: Sequence[Part], before: np.ndarray | None = None
) -> Iterator[tuple[np.ndarray, int, np.ndarray, np.ndarray, np.ndarray]]:
    """Blocks of: places in `queries`, the part and rows closest to them, and both's values."""
    filled = [part for part in parts if len(part[1])]
    if not len(queries[1]) or not filled:
        return
    sample = [_coarse(read_rows(array, likeness.evenly(rows, 64))) for array, rows in filled]
    centre = np.concatenate(sample).mean(axis=0)

    def sketches(parts: Sequence[Part]) -> likeness.Sketches:
        blocks = (read_rows(array, block) for array, rows in parts for block in _cut(array, rows))
        return np.concatenate([likeness.sketch(_coarse(block) - centre) for block in blocks])

    references = sketches(filled)
    limit = len(references) if before is None else before
    closest = likeness.closest(sketches([queries]), references, limit)
    for part, (array, rows) in enumerate(parts):
        for at in _cut(array, np.flatnonzero((closest >= 0) & (closest < len(rows)))):
            matched = rows[closest[at]]
            yield (
                at,
                part,
                matched,
                read_rows(queries[0], queries[1][at]),
                read_rows(array, matched),
            )
        closest = closest - len(rows)


def _cut(array: np.ndarray, rows: np.ndarray) -> list[np.ndarray]:
    """Rows of `array`, in blocks that keep memory flat."""
    step = int(np.clip(BLOCK_BYTES // max(1, array[:1].nbytes), 1, 4096))
    return [rows[start : start + step] for start in range(0, len(rows), step)]


def _coarse(values: np.ndarray) -> Float[np.ndarray, "images width"]:
    if values.ndim == 2:
        return values
    stride = max(1, values.shape[1] // (4 * SEARCH_SIDE))
    return _grid(values[:, ::stride, ::stride], SEARCH_SIDE)


def _grid(pixels: np.ndarray, side: int, grey: bool = False) -> Float[np.ndarray, "images cells"]:
    """Each image's mean colours on a grid. Stacked into one tall image, they shrink in one call."""
    count, height, width, channels = pixels.shape
    side = min(side, height)
    tall = from_pixels(pixels.reshape(count * height, width, channels))
    small = tall.resize((side, count * side), Image.Resampling.BOX)
    return np.asarray(small.convert("L") if grey else small, np.float32).reshape(count, -1)


def _same_pixels(first: np.ndarray, second: np.ndarray) -> Bool[np.ndarray, " pairs"]:
    """Copies differ by faint noise all over; two like images differ clearly in some place."""
    # JPEG and resizing move single pixels a lot, so small images get a coarser grid.
    side = CONFIRM_SIDE if first.shape[1] >= 4 * CONFIRM_SIDE else SEARCH_SIDE
    colour = _grid(first, side) - _grid(second, side)
    grey = _grid(first, side, grey=True)
    brightness = grey - _grid(second, side, grey=True)
    return (
        (np.abs(colour).max(axis=1) <= MAX_COLOUR_CHANGE)
        & (np.abs(brightness).max(axis=1) <= MAX_BRIGHTNESS_CHANGE)
        & (np.sqrt(np.square(brightness).mean(axis=1)) <= MAX_NOISE * grey.std(axis=1))
    )


def _same_pictures(first: Image.Image, second: Image.Image) -> bool:
    format = ImageFormat(4 * CONFIRM_SIDE, 3)
    return bool(_same_pixels(conform(first, format)[None], conform(second, format)[None])[0])


def _same_embeddings(first: np.ndarray, second: np.ndarray) -> Bool[np.ndarray, " pairs"]:
    return (_cosines(first, second) > COPY_COSINE) | (first == second).all(axis=1)


def _cosines(first: np.ndarray, second: np.ndarray) -> Float[np.ndarray, " pairs"]:
    return (likeness.directions(first) * likeness.directions(second)).sum(axis=1)
