"""Embeds one collection for decisions.py, as it is and as other sources would show it.

    python benchmarks/embed_collection.py IMAGES OUT.npz [--per-class 200] [--side 112]

IMAGES is labeled data as `jaxossl train` takes it.
"""

import argparse

import jax
import numpy as np
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

from jaxossl.data import ImageFormat, open_source
from jaxossl.models.pretrained import DEFAULT_BACKBONE, load_pretrained

COPIED, COPIES = 12, 3  # so many images of each class get so many near-copies
BATCH = 16


def blur(image):
    return image.filter(ImageFilter.GaussianBlur(image.width / 60))


def tint(image):
    return ImageOps.colorize(image.convert("L"), "#301060", "#ffe090", mid="#d05030")


def lines(image):
    edges = image.convert("L").filter(ImageFilter.GaussianBlur(1)).filter(ImageFilter.FIND_EDGES)
    inside = ImageOps.crop(edges, 1).resize(image.size)  # the filter leaves the border as it was
    return ImageOps.invert(ImageOps.autocontrast(inside, cutoff=2)).convert("RGB")


SOURCES = {"blur": blur, "tint": tint, "lines": lines}


def near_copy(image, rng):
    """As the next frame of a video or an augmented export: cropped, flipped, lit otherwise."""
    margins = rng.uniform(0, 0.1 * image.width, 4) * [1, 1, -1, -1]
    copy = image.resize(image.size, box=tuple(margins + np.array([0, 0, *image.size])))
    copy = ImageOps.mirror(copy) if rng.random() < 0.5 else copy
    return ImageEnhance.Brightness(copy).enhance(rng.uniform(0.85, 1.15))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images")
    parser.add_argument("out")
    parser.add_argument("--per-class", type=int, default=200)
    parser.add_argument("--side", type=int, default=112)
    parser.add_argument("--backbone", default=DEFAULT_BACKBONE)
    options = parser.parse_args()

    rng, source = np.random.default_rng(0), open_source(options.images, labeled=True)
    by_class = [
        rng.permutation(np.flatnonzero(source.labels == name))[: options.per_class]
        for name in np.unique(source.labels)
    ]
    rows = np.concatenate(by_class)
    loaded = source.select(rows).load(ImageFormat(options.side, 3))
    images = [Image.fromarray(pixels) for pixels in loaded.images]
    copied = np.flatnonzero(np.isin(rows[loaded.kept], [part[:COPIED] for part in by_class]))

    model = load_pretrained(options.backbone, options.side).model()
    forward = jax.jit(lambda model, pixels: model(pixels / 255)["features"])

    def embed(images):
        pixels = np.stack(images + images[:1] * (-len(images) % BATCH))
        batches = pixels.reshape(-1, BATCH, *pixels.shape[1:])
        return np.concatenate([forward(model, batch) for batch in batches])[: len(images)]

    copies = embed([near_copy(images[row], rng) for row in copied.repeat(COPIES)])
    np.savez(
        options.out,
        labels=loaded.labels,
        embeddings=embed(images),
        copied=copied,
        copies=copies.reshape(len(copied), COPIES, -1),
        **{name: embed([change(image) for image in images]) for name, change in SOURCES.items()},
    )


if __name__ == "__main__":
    main()
