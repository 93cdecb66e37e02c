"""Forecasts whether a frozen backbone or a network trained from scratch will classify better.

Two probes classify the labeled images: one on the backbone's features, and one on histograms of
oriented gradients (Dalal and Triggs, 2005), which stand in for a small network. With few labels
they are noisy, so the spread of the backbone's features counts too: it maps images unlike those
that it was trained on, such as digits, to nearly one direction.

The constants were chosen with benchmarks/routes.py.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, UInt8

from jaxossl.vectors import unit

SIDE, GRID, ORIENTATIONS = 32, 5, 8  # of the histograms
COPY_COSINE = 0.95
RIDGE = 0.1
NEUTRAL_SPREAD = 0.3  # digits have about 0.2, and everyday photos 0.5 to 0.9
LEAST_PHOTO_SPREAD = 0.4
Vectors = Float[np.ndarray, "images width"]
Thumbnails = UInt8[np.ndarray, "images side side channels"]
Labels = Int[np.ndarray, " labeled"]


class Evidence(NamedTuple):
    """What a sample of the images shows.

    Attributes:
        tested: The labeled images that the probes were tested on. If none, both accuracies are 0.
        spread: One minus the mean cosine between two images' features.
        line_art: Whether the images are like characters or drawings.
    """

    tested: int
    frozen_accuracy: float
    pixel_accuracy: float
    spread: float
    line_art: bool

    def favours_frozen(self, sampled_share: float = 1.0) -> bool:
        """`sampled_share` is the share of its classes' labels that the sample holds."""
        # Photos of one kind of thing have a low spread too, and are still hard to learn anew.
        spread = self.spread if self.line_art else max(self.spread, LEAST_PHOTO_SPREAD)
        # A new network beats the pixel probe on digits, and falls short of it on photos.
        shortfall = (spread - NEUTRAL_SPREAD) * (0.5 + 30 / max(self.tested, 1))
        # It gains more from the other labels than a classifier on fixed features does.
        scratch_error = (1 - self.pixel_accuracy + shortfall) * max(sampled_share**0.25, 0.5)
        return 1 - self.frozen_accuracy < scratch_error


def weigh(features: Vectors, thumbnails: Thumbnails, labels: Labels) -> Evidence:
    """`labels` are those of the first images. Any others are unlabeled."""
    directions = unit(features.astype(float))
    spaces = directions, gradient_histograms(thumbnails)
    centred = [unit(x - x.mean(axis=0))[: len(labels)] for x in spaces]
    cosines = [x @ x.T for x in centred]
    # A near-copy would give away the label of the image that is left out.
    copies = (np.maximum(*cosines) > COPY_COSINE) & (labels[:, None] == labels)
    kept = np.flatnonzero(~np.tril(copies, -1).any(axis=1))
    tested = np.bincount(labels[kept])[labels[kept]] > 1
    hits = [leave_one_out(x[np.ix_(kept, kept)], labels[kept])[tested] for x in cosines]
    frozen, pixel = (float(right.sum() / max(len(right), 1)) for right in hits)
    spread = 1 - _mean_cosine(directions)
    return Evidence(int(tested.sum()), frozen, pixel, spread, is_line_art(thumbnails))


def is_line_art(images: Thumbnails) -> bool:
    """Whether each has two tones, and they are not all one object on a plain ground."""
    grey = images.mean(axis=-1).reshape(len(images), -1)
    grey = unit(grey - grey.mean(axis=1, keepdims=True))
    # Otsu's measure: the share of the variance that lies between the dark and the bright pixels.
    dark = np.arange(1, grey.shape[1])
    between = np.sort(grey).cumsum(axis=1)[:, :-1] ** 2 * grey.shape[1] / (dark * dark[::-1])
    return bool(np.median(between.max(axis=1)) > 0.8 and _mean_cosine(grey) < 0.8)


def _mean_cosine(directions: Vectors) -> float:
    return float((directions @ directions.T)[np.triu_indices(len(directions), 1)].mean())


def leave_one_out(
    cosines: Float[np.ndarray, "labeled labeled"], labels: Labels
) -> Bool[np.ndarray, " labeled"]:
    """Whether kernel ridge regression on the other images gets each image right."""
    targets = np.eye(labels.max() + 1)[labels]
    inverse = np.linalg.inv(np.exp(2 * (cosines - 1)) + RIDGE * np.eye(len(labels)))
    # The closed form of all the refits (Rifkin and Lippert, 2007).
    predictions = targets - inverse @ targets / np.diag(inverse)[:, None]
    return predictions.argmax(axis=1) == labels


def gradient_histograms(images: Thumbnails) -> Vectors:
    """How strong the edges of each orientation are, around each point of a grid."""
    down, right = np.gradient(images.astype(np.float32), axis=(1, 2))
    # Squaring doubles the angle, so that an edge counts the same whichever side is brighter.
    doubled = np.sum((right + 1j * down) ** 2, axis=-1)[..., None]
    offsets = np.angle(doubled) / (2 * np.pi) - np.arange(ORIENTATIONS, dtype="f4") / ORIENTATIONS
    shares = np.maximum(0, 1 - ORIENTATIONS * np.abs(offsets - np.round(offsets)))
    side = images.shape[1]
    distances = (np.arange(side) + 0.5) * GRID / side - (np.arange(GRID)[:, None] + 0.5)
    windows, edges = np.exp(-2 * distances**2), np.sqrt(np.abs(doubled)) * shares
    pooled = np.einsum("iy,jx,nyxo->nijo", windows, windows, edges, optimize=True)
    return unit(np.sqrt(pooled).reshape(len(images), -1))
