"""Tries the default pretrained backbone on a sample of a run's images. No test image is seen."""

import logging
from dataclasses import replace

import numpy as np

from jaxossl import hosts
from jaxossl.data import Split
from jaxossl.data.depth import with_levels
from jaxossl.data.labels import class_numbers
from jaxossl.data.source import concatenate
from jaxossl.errors import InputError
from jaxossl.frozen.embedding import embed_source
from jaxossl.models.pretrained import DEFAULT_BACKBONE, Pretrained, load_pretrained
from jaxossl.runs import probes

log = logging.getLogger("jaxossl")
MOST_LABELED, MOST_CLASSES = 300, 30
FEWEST_IMAGES = 64  # pool images make up for fewer labels


def load_on_every_host(image_size: int | None) -> Pretrained:
    """The default backbone. If one host cannot load it, all raise its InputError."""
    loaded = []
    hosts.from_each(lambda: loaded.append(load_pretrained(DEFAULT_BACKBONE, image_size)))
    return loaded[0]


def gather_evidence(split: Split, pretrained: Pretrained) -> tuple[probes.Evidence, float]:
    """The evidence, and the share of its classes' labels that it rests on. Hosts agree on both."""
    assert split.labeled.labels is not None
    rng, labels = np.random.default_rng(0), class_numbers(split.labeled.labels, split.classes)
    rows = _even_sample(labels, rng)
    others = rng.permutation(len(split.pool))[: max(FEWEST_IMAGES - len(rows), 0)]
    sample = concatenate([split.labeled.select(rows), split.pool.select(others)])
    log.info(f"Trying {DEFAULT_BACKBONE} on {len(sample)} images, to choose a backbone.")
    levels = with_levels(pretrained.format, split.labeled, split.pool)
    pretrained = replace(pretrained, format=levels)
    embedded = embed_source(sample, pretrained)
    kept = embedded.kept
    assert kept is not None
    if not np.isin(np.arange(len(rows)), kept).all():
        raise InputError(
            f"Cannot read the labeled image {embedded.first_skipped()}. Repair or remove it."
        )

    def weigh() -> probes.Evidence:
        format = replace(pretrained.format, size=probes.SIDE, pad=False)
        thumbnails = sample.select(kept).load(format).images
        return probes.weigh(embedded.images, thumbnails, labels[rows])

    sampled_share = len(rows) / int(np.isin(labels, labels[rows]).sum())
    return probes.Evidence(*hosts.from_writer(weigh)), sampled_share


def describe(evidence: probes.Evidence) -> str:
    kind = "characters or drawings" if evidence.line_art else "photos"
    prior = (
        f"The images look like {kind}, and the pretrained features have a spread of "
        f"{evidence.spread:.2f} on them (digits have about 0.2, everyday photos over 0.5)."
    )
    if not evidence.tested:
        return f"No class has two distinct labeled images to test on. {prior}"
    return (
        f"Of {evidence.tested} labeled images, a probe got {evidence.frozen_accuracy:.0%} right "
        f"from pretrained features and {evidence.pixel_accuracy:.0%} from the pixels. {prior}"
    )


def _even_sample(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Random rows, drawn in turn from each of the largest classes."""
    order = rng.permutation(len(labels))
    largest = np.argsort(-np.bincount(labels), kind="stable")[:MOST_CLASSES]
    by_class = [order[labels[order] == label] for label in largest]
    turns = np.concatenate([np.arange(len(rows)) for rows in by_class])
    return np.sort(np.concatenate(by_class)[np.argsort(turns, kind="stable")[:MOST_LABELED]])
