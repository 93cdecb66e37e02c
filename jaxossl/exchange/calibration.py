"""An imported model's cutoff, and an imported teacher's classifier."""

import logging
import math
from dataclasses import replace
from typing import Any

import numpy as np

from jaxossl.calibration.blank import BlankFilter
from jaxossl.calibration.calibrate import calibrate
from jaxossl.calibration.cutoff import FEWEST_HELD_OUT, HELD_OUT, KEEP, Cutoff
from jaxossl.calibration.evidence import Evidence
from jaxossl.data import ImageFormat, ImageSet, Source, open_source
from jaxossl.data.labels import class_numbers, has_class, natural_order
from jaxossl.errors import InputError, some
from jaxossl.exchange.code_bases import Layout
from jaxossl.models.anchor_head import FarFromAnchors, NearestAnchors
from jaxossl.models.network import Model
from jaxossl.models.tiles import map_batches
from jaxossl.predictor import Predictor
from jaxossl.runs.models import UNCALIBRATED
from jaxossl.scores.detectors import Softmax
from jaxossl.vectors import unit

log = logging.getLogger("jaxossl")
LEFT_OUT = 2000  # so many anchors fix the cutoff to within a percent


def uncalibrated(layout: Layout) -> Cutoff:
    if not isinstance(layout.detector, Softmax):
        return Cutoff(0.0, f"{UNCALIBRATED}: even odds by the checkpoint's own detector")
    top = (1 + 1 / layout.classes) / 2  # halfway from chance to certainty
    return Cutoff(math.log((1 - top) / top), f"{UNCALIBRATED}: a confidence of {top:.0%}")


def open_labeled(labeled: Any) -> Source:
    source = open_source(labeled, labeled=True)
    return source.select(has_class(np.asarray(source.labels)))


def classes_of(source: Source | ImageSet | None) -> list[str]:
    return [] if source is None or source.labels is None else natural_order(source.labels)


def readable(source: Source, format: ImageFormat | None) -> ImageSet:
    if source.embedding_width is not None or not len(images := source.load(format)):
        raise InputError("--labeled or --whiten has no readable image. Give it some.")
    return images


def calibrated(predictor: Predictor, labeled: Source) -> Predictor:
    """Set the cutoff by the images of the model's classes, which it must not have trained on."""
    known = labeled.select(np.isin(np.asarray(labeled.labels), predictor.classes))
    if len(known) < FEWEST_HELD_OUT:
        raise InputError(
            f"--labeled has {len(known)} images of the classes {some(predictor.classes)}. "
            f"A cutoff needs {FEWEST_HELD_OUT}. Give more, or name the outputs with --classes."
        )
    scored = predictor.score(readable(known, predictor.format))
    accuracy = np.mean(scored.label == scored.images.labels)
    log.info(f"The cutoff is set on {len(known):,} images; accuracy there is {accuracy:.1%}.")
    labels = class_numbers(np.asarray(scored.images.labels), predictor.classes)
    predictor = replace(predictor, blank_filter=BlankFilter.fit(scored.images.images, labels))
    return _with_calibration(predictor, scored.unknown_score, scored.logits, labels, HELD_OUT)


def _with_calibration(
    predictor: Predictor, scores: np.ndarray, logits: np.ndarray | None, labels: Any, source: str
) -> Predictor:
    evidence = Evidence(
        held_out=scores,
        held_out_classes=labels,
        held_out_logits=logits,
        pool=np.zeros(0),
        pool_logits=np.zeros((0, len(predictor.classes))),
    )
    calibration = replace(calibrate(evidence).calibration, source=source)
    return replace(predictor, cutoff=calibration.cutoff(KEEP), calibration=calibration)


def with_anchors(teacher: Predictor, labeled: Source) -> Predictor:
    """Make the images anchors. For the cutoff, each is scored against all the others."""
    images = readable(labeled, teacher.format)
    if len(classes := classes_of(images)) < 2:
        raise InputError("--labeled has fewer than two classes. Give images of two or more.")
    rows = np.arange(len(images))
    anchors = unit(map_batches(_project, images.images.__getitem__, rows, teacher.model))
    labels = class_numbers(np.asarray(images.labels), classes).astype(np.int32)

    left_out = rows[:: math.ceil(len(rows) / LEFT_OUT)]
    scores = np.array([-np.delete(anchors @ anchors[row], row).max() for row in left_out])
    source = "labeled images, each left out in turn"
    if len(rows) < FEWEST_HELD_OUT:
        source = f"{UNCALIBRATED}: only {len(rows)} {source}"

    network, variables = teacher.model.network, teacher.model.variables
    heads = (*network.heads, ("logits", NearestAnchors(len(classes), len(rows))))
    constants = {**variables["constants"], "logits": {"anchors": anchors, "labels": labels}}
    predictor = replace(
        teacher,
        model=Model(network.clone(heads=heads), {**variables, "constants": constants}),
        detector=FarFromAnchors(),
        classes=tuple(classes),
        blank_filter=BlankFilter.fit(images.images, labels),
    )
    return _with_calibration(predictor, scores, None, labels[left_out], source)


def _project(images: Any, number: Any, model: Model) -> Any:
    return model(images)["projection"]
