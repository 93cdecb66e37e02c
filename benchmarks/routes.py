"""Training from scratch against a frozen backbone, and which of them a default run takes.

    python benchmarks/routes.py DATA
    python benchmarks/routes.py DATA --collections mnist cifar10 --labels 2 25 --seeds 10

DATA holds mnist.npz and cifar10.npz (docs/protocols.md), and the class folders caltech101/,
clothing/train/ and steel/. Each route runs once, on seed 0, and gives its accuracy and AUROC. The
choice is made on every seed.
"""

import argparse
import functools
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont, ImageOps
from sklearn.datasets import load_digits

import jaxossl
from jaxossl.data import ImageFormat, open_source, user_split
from jaxossl.runs.backbone import choose_backbone
from jaxossl.runs.config import Config

PER_CLASS, UNLABELED, TEST_SHARE, KNOWN_SHARE = 170, 120, 1 / 3, 0.6
Collection = tuple[np.ndarray, np.ndarray]


def first_of_each_class(labels, classes=10, count=PER_CLASS):
    names = np.unique(labels)[:classes]
    return np.concatenate([np.flatnonzero(labels == name)[:count] for name in names])


def arrays(images, labels, count=PER_CLASS) -> Collection:
    rows = first_of_each_class(labels, count=count)
    return images[rows].squeeze(), labels[rows]


def stored(file, count=PER_CLASS) -> Collection:
    with np.load(file) as data:
        return arrays(data["x_train"], data["y_train"], count)


def shrunk(folder, side, channels=3, classes=10) -> Collection:
    source = open_source(folder, labeled=True)
    source = source.select(first_of_each_class(source.labels, classes))
    return np.array(source.load(ImageFormat(side, channels)).images).squeeze(), source.labels


def changed(collection, change: Callable) -> Collection:
    rng, (images, labels) = np.random.default_rng(0), collection
    return np.stack([change(Image.fromarray(image), rng) for image in images]), labels


def drawn(draw: Callable) -> Collection:
    """`draw` paints a class on a canvas of 96 pixels, in an ink that stands out from the ground."""
    rng, labels, images = np.random.default_rng(0), np.arange(10).repeat(PER_CLASS), []
    for label in labels:
        ground, ink = rng.permutation([rng.integers(0, 110, 3), rng.integers(146, 256, 3)])
        canvas = Image.new("RGB", (96, 96), tuple(ground))
        canvas = draw(canvas, label, tuple(ink), rng).resize((32, 32), Image.Resampling.BICUBIC)
        images.append(np.uint8(np.clip(rng.normal(canvas, 6), 0, 255)))
    return np.stack(images), labels


def shape(canvas, label, ink, rng):
    """A polygon, a disc or a star, filled or in outline, anywhere and at any angle."""
    corners, inner = ((3, 1), (4, 1), (40, 1), (10, 0.45), (8, 0.35))[label % 5]
    angles = rng.uniform(0, 7) + np.arange(corners) * 2 * np.pi / corners
    radii = rng.uniform(24, 36) * np.where(np.arange(corners) % 2, inner, 1)
    points = rng.uniform(36, 60, 2) + radii[:, None] * np.c_[np.cos(angles), np.sin(angles)]
    fill = ink if label < 5 else None
    ImageDraw.Draw(canvas).polygon(points.ravel().tolist(), fill, ink, 4)
    return canvas


def house_number(canvas, label, ink, rng):
    """A blurred digit between two others."""
    text = f"{rng.integers(10)}{label}{rng.integers(10)}"
    font, centre = ImageFont.load_default(rng.integers(64, 96)), tuple(rng.uniform(41, 55, 2))
    ImageDraw.Draw(canvas).text(centre, text, ink, font, "mm", stroke_width=int(rng.integers(4)))
    canvas = canvas.rotate(rng.uniform(-12, 12), fillcolor=canvas.getpixel((0, 0)))
    return canvas.filter(ImageFilter.GaussianBlur(rng.uniform(1, 3)))


def collections(data: Path) -> dict[str, Callable[[], Collection]]:
    def digits():
        images, labels = load_digits(return_X_y=True)
        return arrays(np.uint8(np.round(images.reshape(-1, 8, 8) * 255 / 16)), labels)

    def scanned(image, _):
        return ImageOps.invert(image.resize((224, 224), Image.Resampling.BICUBIC))

    def halved(image, _):
        return image.resize((16, 16), Image.Resampling.BICUBIC)

    def turned(image, rng):
        return image.rotate(rng.uniform(0, 360), Image.Resampling.BILINEAR)

    mnist, clothing = functools.partial(stored, data / "mnist.npz"), data / "clothing" / "train"
    return {
        "digits": digits,
        "mnist": mnist,
        "mnist-224": lambda: changed(mnist(), scanned),
        "mnist-turned": lambda: changed(mnist(), turned),
        "house-numbers": lambda: drawn(house_number),
        "shapes": lambda: drawn(shape),
        "cifar10": lambda: stored(data / "cifar10.npz"),
        "cifar10-16": lambda: changed(stored(data / "cifar10.npz", 520), halved),
        "caltech-32": lambda: shrunk(data / "caltech101", 32, classes=20),
        "clothing-16": lambda: shrunk(clothing, 16),
        "clothing-32": lambda: shrunk(clothing, 32),
        "clothing-64": lambda: shrunk(clothing, 64),
        "steel-32": lambda: shrunk(data / "steel", 32, 1),
    }


def open_set(collection: Collection, labels_per_class: int, seed: int) -> dict:
    """The seed draws the labels. The known classes, the pool and the test set stay the same."""
    (images, labels), fixed = collection, np.random.default_rng(0)
    names = fixed.permutation(np.unique(labels))
    rng, labeled, pool, test = np.random.default_rng(seed), [], [], []
    for number, name in enumerate(names):
        rows = fixed.permutation(np.flatnonzero(labels == name))
        unlabeled = min(UNLABELED, math.ceil(len(rows) * UNLABELED / PER_CLASS))
        spare, rest = np.split(rows, [-unlabeled])
        if number < round(KNOWN_SHARE * len(names)):
            labeled += [*rng.permutation(spare)[:labels_per_class]]
        test += [*rest[: round(TEST_SHARE * len(rest))]]
        pool += [*rest[round(TEST_SHARE * len(rest)) :]]
    return {
        "labeled": (images[labeled], labels[labeled]),
        "unlabeled": images[pool],
        "test": (images[test], labels[test]),
    }


def route_figures(data: dict, **settings) -> str:
    test = jaxossl.fit(**data, **settings).metrics["test"]
    return f"{100 * test['accuracy']:.1f}, {100 * test['auroc']:.1f}"


def frozen_choices(collection: Collection, labels_per_class: int, seeds: int) -> int:
    splits = (user_split(**open_set(collection, labels_per_class, seed)) for seed in range(seeds))
    return sum(choose_backbone(Config(), split).frozen for split in splits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--collections", nargs="+", choices=list(collections(Path())))
    parser.add_argument("--labels", nargs="+", type=int, default=[2, 10, 50], help="a class")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--image-size", type=int, default=98, help="of the frozen route")
    parser.add_argument("--choices-only", action="store_true")
    options = parser.parse_args()

    print("| Collection | Labels a class | From scratch | Frozen | Chose frozen |")
    print("|---|--:|---|---|--:|")
    makers = collections(options.data)
    for name in options.collections or makers:
        collection = makers[name]()
        for count in options.labels:
            data, figures = open_set(collection, count, seed=0), ["", ""]
            if not options.choices_only:
                figures[0] = route_figures(data, backbone="small")
                figures[1] = route_figures(data, frozen=True, image_size=options.image_size)
            chosen = f"{frozen_choices(collection, count, options.seeds)} of {options.seeds}"
            print(f"| {name} | {count} | {' | '.join(figures)} | {chosen} |", flush=True)


if __name__ == "__main__":
    main()
