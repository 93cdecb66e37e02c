"""Carries out a plan that trains a network."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from jaxossl import catalog
from jaxossl.calibration.blank import BlankFilter
from jaxossl.calibration.calibrate import calibrate
from jaxossl.calibration.cutoff import KEEP, Cutoff
from jaxossl.calibration.evidence import Evidence
from jaxossl.calibration.share import Share
from jaxossl.evaluation.metrics import measure
from jaxossl.evaluation.scored import Comparison, Findings, Scored
from jaxossl.methods import Task, Verdict
from jaxossl.models.network import Model
from jaxossl.predictor import Predictor
from jaxossl.runs.inputs import Inputs
from jaxossl.runs.plan import Plan, fit_batches
from jaxossl.scores.detectors import Detector, Softmax
from jaxossl.training.schedule import steps_for_images
from jaxossl.training.trainer import Trainer

log = logging.getLogger("jaxossl")


def train_network(plan: Plan, out: Path | None) -> tuple[Predictor, Findings]:
    """With `out`, training saves its checkpoints there, and resumes from them."""
    assert plan.training is not None
    inputs, training, task = plan.inputs, plan.training, plan.training.task
    interval = plan.config.checkpoint_seconds
    trainer = Trainer(task, training.stages, training.steps, out, interval, chunks=training.chunks)
    last = trainer.train()
    verdict, model, seconds = plan.method.finish(last), last.model, trainer.seconds
    if verdict.labels_only:
        model = _train_labels_only(plan, training.every_label, out)

    blank_filter = BlankFilter.fit(inputs.labeled.images, inputs.labels)
    predictor = _uncalibrated(model, verdict.detector, inputs, task)
    predictor = replace(predictor, blank_filter=blank_filter)
    labeled, pool = predictor.score(inputs.labeled), predictor.score(inputs.pool)
    if training.twin is None:
        evidence = _evidence(task, labeled, pool)
    else:
        evidence = _evidence_of_twin(plan, training.twin, out)
    if verdict.labels_only:  # that classifier is trained on every label, so none can measure it
        evidence = replace(evidence, held_out_logits=None)
    found = calibrate(evidence)
    calibration = found.calibration.through(verdict.cutoff) if verdict.cutoff else found.calibration
    cutoff = verdict.cutoff or calibration.cutoff(KEEP)
    predictor = replace(predictor, cutoff=cutoff, calibration=calibration)
    labeled, pool = (
        replace(scored, threshold=cutoff.threshold, calibration=calibration)
        for scored in (labeled, pool)
    )

    test = None if inputs.test is None else predictor.score(inputs.test)
    right = evidence.right if training.twin is None else np.zeros(0, bool)
    return predictor, Findings(
        method=plan.config.method,
        backbone=inputs.backbone.name,
        labeled=labeled,
        pool=inputs.with_pool_truth(pool),
        test=test,
        declared_unknown=inputs.declared_unknown,
        cutoff=cutoff,
        share=_share(verdict, found.share, pool),
        held_out_accuracy=found.accuracy,
        held_out_count=0 if found.accuracy is None else found.count,
        comparison=_compare(plan, test, right, out) if plan.config.compare else None,
        steps=training.steps,
        seconds=seconds,
        notes=training.notes + found.notes + verdict.notes,
        files=verdict.files,
    )


def _share(verdict: Verdict, calibrated: Share | None, pool: Scored) -> Share | None:
    if not len(pool.images) or (share := verdict.share or calibrated) is None:
        return None
    rightly = 1 - verdict.mistaken
    share = Share(rightly * share.estimate, rightly * share.low, share.high)
    return share if verdict.share else share.with_blanks(float(np.mean(pool.is_blank)))


def _evidence(task: Task, labeled: Scored, pool: Scored) -> Evidence:
    # A labeled image that is in the pool too was trained on, and says nothing of new images.
    # Blank images would make a mode of their own, and draw the boundary from the unknown classes.
    fresh = ~(np.isin(pool.unknown_score, labeled.unknown_score) | pool.is_blank)
    return Evidence(
        held_out=labeled.unknown_score[task.held_out],
        held_out_classes=task.held_out_labels,
        held_out_logits=labeled.logits[task.held_out],
        held_out_in_pool=np.isin(labeled.unknown_score[task.held_out], pool.unknown_score),
        pool=pool.unknown_score[fresh],
        pool_logits=pool.logits[fresh],
        trained=labeled.unknown_score[task.labeled],
    )


def _evidence_of_twin(plan: Plan, task: Task, out: Path | None) -> Evidence:
    assert plan.training is not None
    log.info(f"Training again without {len(task.held_out)} labels, to calibrate on those.")
    inputs, training, folder = plan.inputs, plan.training, out and out / "calibration"
    arguments = training.stages, training.steps, folder, plan.config.checkpoint_seconds
    last = Trainer(task, *arguments, chunks=training.chunks).train()
    twin = _uncalibrated(last.model, plan.method.finish(last).detector, inputs, task)
    return _evidence(task, twin.score(inputs.labeled), twin.score(inputs.pool))


def _uncalibrated(model: Model, detector: Detector, inputs: Inputs, task: Task) -> Predictor:
    classes, cutoff = inputs.split.classes, Cutoff(0.0, "nothing")
    mirror = task.predicts_with_flip
    return Predictor(model, detector, classes, task.image_shape, inputs.format, mirror, cutoff)


def _train_labels_only(plan: Plan, task: Task, out: Path | None) -> Model:
    """What the labels-only method gives in as many steps, or on the same budget of images."""
    assert plan.training is not None
    log.info("Training on the labels alone.")
    config, training, method = plan.config, plan.training, catalog.method_class(catalog.LABELS_ONLY)
    _, rehearsal = fit_batches(config, method(), task, replace(training.batches, batch_scale=1.0))
    stages = rehearsal.stages
    steps = steps_for_images(stages, config.images) if config.images else training.steps
    name = "labels-only" if task is training.every_label else "labels-only-held-out"
    folder, interval = out and out / name, config.checkpoint_seconds
    return Trainer(task, stages, steps, folder, interval, chunks=rehearsal.chunks).train().model


def _compare(
    plan: Plan, test: Scored | None, right: np.ndarray, out: Path | None
) -> Comparison | None:
    """Against the labels alone: on the test images if possible, else on the held-out labels.

    `right` tells which of those the run's own classifier got right.
    """
    assert plan.training is not None
    inputs, task = plan.inputs, plan.training.task

    def rival(task: Task) -> Predictor:
        return _uncalibrated(_train_labels_only(plan, task, out), Softmax(), inputs, task)

    if test is not None and (ours := measure(test))["accuracy"] is not None:
        theirs = measure(rival(plan.training.every_label).score(test.images))
        return Comparison(
            on="test images",
            count=ours["known_images"],
            with_pool=ours["accuracy"],
            labels_only=theirs["accuracy"],
            labels_only_auroc=theirs["auroc"],
        )
    if not len(right):
        log.warning("compare=true needs test images or held-out labels; this run has neither.")
        return None
    guesses = rival(task).score(inputs.labeled).logits[task.held_out].argmax(axis=1)
    return Comparison(
        on="held-out labels",
        count=len(guesses),
        with_pool=float(right.mean()),
        labels_only=float(np.mean(guesses == task.held_out_labels)),
    )
