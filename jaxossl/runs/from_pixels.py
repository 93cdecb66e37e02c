"""Carries out a plan that trains a network."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from jaxossl import catalog
from jaxossl.calibration.cutoff import FEWEST_HELD_OUT, Cutoff, calibrated_cutoff
from jaxossl.calibration.pool_cutoff import pool_cutoff
from jaxossl.calibration.share import estimate_share
from jaxossl.evaluation.metrics import measure
from jaxossl.evaluation.scored import Comparison, Findings, Scored
from jaxossl.methods import Task
from jaxossl.models.network import Model
from jaxossl.predictor import Predictor
from jaxossl.runs.inputs import Inputs
from jaxossl.runs.plan import Plan, fit_batches
from jaxossl.scores.detectors import Detector, Softmax
from jaxossl.training.schedule import steps_for_images
from jaxossl.training.trainer import Trainer

log = logging.getLogger("jaxossl")
ROUGH_CUTOFF = (
    f"Fewer than {FEWEST_HELD_OUT} labels were held out, so the cutoff for is_unknown is rough. "
    "The order of the unknown scores does not depend on it."
)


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

    predictor = _uncalibrated(model, verdict.detector, inputs, task)
    labeled, pool = predictor.score(inputs.labeled), predictor.score(inputs.pool)
    held_out, truth = task.held_out, task.held_out_labels
    scores, guesses = labeled.unknown_score[held_out], labeled.logits[held_out].argmax(axis=1)
    cutoff, share = verdict.cutoff, verdict.share
    if cutoff is None and len(held_out) >= FEWEST_HELD_OUT:
        cutoff = calibrated_cutoff(scores)
    cutoff = cutoff or pool_cutoff(pool.unknown_score, labeled.unknown_score)
    if share is None and len(held_out) and len(pool.images):
        share = estimate_share(scores, truth, pool.unknown_score, pool.logits.argmax(axis=1))
    predictor = replace(predictor, cutoff=cutoff)

    test = None if inputs.test is None else predictor.score(inputs.test)
    # The labels-only classifier is trained on every label, so none is left to measure it on.
    unseen = 0 if verdict.labels_only else len(held_out)
    accuracy = float(np.mean(guesses == truth)) if unseen else None
    return predictor, Findings(
        method=plan.config.method,
        backbone=inputs.backbone.name,
        labeled=replace(labeled, threshold=cutoff.threshold),
        pool=inputs.with_pool_truth(replace(pool, threshold=cutoff.threshold)),
        test=test,
        declared_unknown=inputs.declared_unknown,
        cutoff=cutoff,
        share=share if len(pool.images) else None,
        held_out_accuracy=accuracy,
        held_out_count=unseen,
        comparison=_compare(plan, test, accuracy, out) if plan.config.compare else None,
        steps=training.steps,
        seconds=seconds,
        notes=verdict.notes + (() if len(held_out) >= FEWEST_HELD_OUT else (ROUGH_CUTOFF,)),
        files=verdict.files,
    )


def _uncalibrated(model: Model, detector: Detector, inputs: Inputs, task: Task) -> Predictor:
    classes, cutoff = inputs.split.classes, Cutoff(0.0, "nothing")
    mirror = task.mirror and not task.one_view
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
    plan: Plan, test: Scored | None, held_out_accuracy: float | None, out: Path | None
) -> Comparison | None:
    """Against the labels alone: on the test images if possible, else on the held-out labels."""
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
    if held_out_accuracy is None:
        log.warning("compare=true needs test images or held-out labels; this run has neither.")
        return None
    guesses = rival(task).score(inputs.labeled).logits[task.held_out].argmax(axis=1)
    return Comparison(
        on="held-out labels",
        count=len(guesses),
        with_pool=held_out_accuracy,
        labels_only=float(np.mean(guesses == task.held_out_labels)),
    )
