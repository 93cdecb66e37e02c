"""Small pictures of single images, from their files or their pixels. Embeddings have none."""

import base64
import contextlib
import io

from PIL import Image

from jaxossl.data import ImageSet
from jaxossl.data.decoding import open_header
from jaxossl.data.images import from_pixels, viewable

THUMBNAIL_SIDE = 144
LOSSLESS_SIDE = 48  # JPEG would smear so few pixels


def has_pixels(images: ImageSet) -> bool:
    return images.images.ndim == 4


def picture(images: ImageSet, row: int) -> Image.Image | None:
    """The image at a thumbnail's size or more. Its file is sharper than what the network saw."""
    if images.files and images.files[row]:
        # A file that has gone or changed since it was read must not cost the run its results.
        with contextlib.suppress(Exception), open_header(images.files[row]) as image:
            image.draft(None, (THUMBNAIL_SIDE, THUMBNAIL_SIDE))  # a JPEG decodes at up to 1/8 size
            return viewable(image)
    return from_pixels(images.images[row]) if has_pixels(images) else None


def thumbnail(images: ImageSet, row: int) -> str | None:
    """A data URL, for a page that needs no other file."""
    if (image := picture(images, row)) is None:
        return None
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    image.info.clear()  # a photo's comments and colour profile can outweigh its thumbnail
    kind, encoded = "png" if max(image.size) <= LOSSLESS_SIDE else "jpeg", io.BytesIO()
    image.save(encoded, kind)
    return f"data:image/{kind};base64,{base64.b64encode(encoded.getvalue()).decode()}"
