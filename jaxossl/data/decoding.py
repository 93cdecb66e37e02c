"""From a file to its upright pixels, at the depth that the file has."""

import functools
import struct
import sys
from collections.abc import Callable
from typing import IO, TypeVar

import numpy as np
from PIL import ExifTags, Image, ImageFile

from jaxossl.data.metadata import without_metadata

MAX_PIXELS = 120_000_000
# Pillow also opens EPS, by running Ghostscript on it, whatever the file is called.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000", "HEIF")
_UPRIGHTING = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}

T = TypeVar("T")
File = str | IO[bytes]
Decoded = Image.Image | np.ndarray  # an array (H, W, C) is deep


def open_header(file: File) -> ImageFile.ImageFile:
    """Open an image without decoding it, and refuse it if it has too many pixels."""
    limit = f"the limit is {MAX_PIXELS:,} pixels. Scale it down"
    try:
        image = _despite_metadata(lambda f: Image.open(f, formats=_available_formats()), file)
    except Image.DecompressionBombError:
        raise ValueError(f"too large; {limit}") from None
    except Image.UnidentifiedImageError:
        raise ValueError("damaged, or in an unsupported format. Save it as JPEG or PNG") from None
    if image.width * image.height > MAX_PIXELS:
        with image:  # which closes the file, unless it is the caller's
            raise ValueError(f"too large at {image.width} x {image.height}; {limit}")
    return image


@functools.cache
def _available_formats() -> tuple[str, ...]:
    import pillow_heif
    from PIL.TiffImagePlugin import II, MM, OPEN_INFO

    pillow_heif.register_heif_opener()
    # Pillow can unpack float64, NumPy's default type, but does not list it among TIFF's layouts.
    for order, unpacking in ((II, "F;64F"), (MM, "F;64BF")):
        OPEN_INFO.setdefault((order, 1, (3,), 1, (64,), ()), ("F", unpacking))
    Image.init()
    return tuple(name for name in _FORMATS if name in Image.OPEN)


def read(file: File, deep_colour: bool = True) -> Decoded:
    """Without `deep_colour`, 16-bit colour is cut to its high bytes, as Pillow does it."""
    return _despite_metadata(lambda sound: _read(sound, deep_colour), file)


def _despite_metadata(use: Callable[[File], T], file: File) -> T:
    """Pillow gives up on a broken comment or colour profile, so try again without them."""
    try:
        return use(file)
    except (OSError, ValueError, SyntaxError, struct.error):
        if (bare := without_metadata(file)) is None:
            raise
        return use(bare)


def _read(file: File, deep_colour: bool) -> Decoded:
    with open_header(file) as image:
        has_low_bytes = deep_colour and _is_deep_colour(image)
        decoded = upright(image)
    if not has_low_bytes:
        return decoded
    with open_header(file) as image:
        # With the other byte order, the same decoder keeps the low bytes.
        unpacking = _unpacking(image)
        swapped = unpacking[:-1] + _OTHER_BYTE_ORDER[unpacking[-1]]
        image.tile = [
            tile._replace(args=(swapped, *tile.args[1:]) if type(tile.args) is tuple else swapped)
            for tile in image.tile
        ]
        return np.asarray(decoded).astype(np.uint16) << 8 | np.asarray(upright(image))


def upright(image: Image.Image) -> Image.Image:
    """Load an opened image, and turn it as its metadata says, if that can be read."""
    image.load()
    try:
        turn = _UPRIGHTING.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Pillow raises many types on broken metadata, and viewers ignore it
        turn = None
    return image if turn is None else image.transpose(turn)


def is_colour(header: Image.Image) -> bool:
    return header.mode not in ("1", "L", "LA") and not _is_deep_grey(header)


def is_deep(header: Image.Image) -> bool:
    return _is_deep_grey(header) or _is_deep_colour(header)


def _is_deep_grey(header: Image.Image) -> bool:
    return header.mode.startswith(("I", "F"))


def _is_deep_colour(header: Image.Image) -> bool:
    return _unpacking(header)[:-1] in ("RGB;16", "RGBA;16", "RGBX;16")


def _unpacking(header: Image.Image) -> str:
    """Pillow's name for the layout of the file's samples, such as RGB;16B."""
    tiles = getattr(header, "tile", None)
    arguments = tiles[0].args if tiles else None
    return str(arguments[0] if arguments and type(arguments) is tuple else arguments)
