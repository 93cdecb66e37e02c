"""A run that trains a network."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from jaxossl import runtime
from jaxossl.calibration.cutoff import FEWEST_HELD_OUT, Cutoff, calibrated_cutoff
from jaxossl.calibration.pool_cutoff import pool_cutoff
from jaxossl.calibration.share import estimate_share
from jaxossl.evaluation.metrics import measure
from jaxossl.evaluation.scored import Comparison, Scored
from jaxossl.methods import Method, Task
from jaxossl.methods.supervised import Supervised
from jaxossl.models.backbones import build_backbone
from jaxossl.models.network import Model, training_arithmetic
from jaxossl.models.portable import check_storable
from jaxossl.predictor import Predictor
from jaxossl.runs import plan as planning
from jaxossl.runs.inputs import Inputs, Outcome
from jaxossl.scores.detectors import Detector, Softmax
from jaxossl.training.schedule import steps_for_images
from jaxossl.training.table import image_table
from jaxossl.training.trainer import Trainer
from jaxossl.training.weights import network_of

log = logging.getLogger("jaxossl")
ROUGH_CUTOFF = (
    f"Fewer than {FEWEST_HELD_OUT} labels were held out, so the cutoff for is_unknown is rough. "
    "The order of the unknown scores does not depend on it."
)


class TrainingJob:
    """Plans on construction, so that a bad request fails before anything is written."""

    def __init__(self, inputs: Inputs, began: float) -> None:
        self.inputs = inputs
        self.method: Method = inputs.config.build_method()
        config = planning.choose_symmetry(inputs.config, inputs.labeled, inputs.labels, inputs.pool)
        pretrained, weights = inputs.pretrained, None
        if pretrained is not None:
            scaling = {"mean": pretrained.mean, "std": pretrained.std}
            weights = {**pretrained.variables, "constants": scaling}
        self.every_label = Task(
            take=image_table(inputs.labeled.images, inputs.pool.images),
            labels=np.concatenate([inputs.labels, np.full(len(inputs.pool), -1)]),
            classes=len(inputs.split.classes),
            backbone=pretrained.backbone if pretrained else build_backbone(str(config.backbone)),
            declared_unknown=len(inputs.labeled) + np.flatnonzero(inputs.declared_unknown),
            mirror=bool(config.mirror),
            turns=config.turns or "none",
            pretrained=weights,
            seed=config.seed,
        )
        counts = self.method.hold_out(np.bincount(inputs.labels), config.protocol is not None)
        self.task = _hold_out(self.every_label, counts, inputs)
        stages = self.method.stages(self.task)
        network = network_of(stages[-1], self.task)
        check_storable(network, self.task.image_shape)
        self.arithmetic = training_arithmetic(network)
        config, rehearsal = planning.choose_batches(config, self.method, self.task)
        self.config = planning.choose_steps(config, self.method, rehearsal, began)
        self.stages, self.chunks = rehearsal.stages, rehearsal.chunks
        self.steps = int(self.config.steps or 0)

    def describe(self) -> str:
        config, side = self.config, self.config.image_size
        scale = "" if config.batch_scale == 1 else f", batches × {config.batch_scale:g}"
        return (
            f"Training {config.method} on {runtime.describe_devices()} in {self.arithmetic}: "
            f"backbone {config.backbone}, {side}×{side} pixels, {self.steps:,} steps{scale}, "
            f"{'with' if config.mirror else 'no'} mirroring, "
            f"{len(self.task.held_out)} labels held out."
        )

    def run(self, out: Path | None) -> Outcome:
        interval = self.config.checkpoint_seconds
        trainer = Trainer(self.task, self.stages, self.steps, out, interval, chunks=self.chunks)
        last = trainer.train()
        verdict, model, seconds = self.method.finish(last), last.model, trainer.seconds
        if verdict.labels_only:
            model = self._train_labels_only(self.every_label, out)

        predictor = self._predictor(model, verdict.detector)
        labeled, pool = predictor.score(self.inputs.labeled), predictor.score(self.inputs.pool)
        held_out, truth = self.task.held_out, self.task.held_out_labels
        scores, guesses = labeled.unknown_score[held_out], labeled.logits[held_out].argmax(axis=1)
        cutoff, share = verdict.cutoff, verdict.share
        if cutoff is None and len(held_out) >= FEWEST_HELD_OUT:
            cutoff = calibrated_cutoff(scores)
        cutoff = cutoff or pool_cutoff(pool.unknown_score, labeled.unknown_score)
        if share is None and len(held_out) and len(pool.images):
            share = estimate_share(scores, truth, pool.unknown_score, pool.logits.argmax(axis=1))
        predictor = replace(predictor, cutoff=cutoff)

        test = None if self.inputs.test is None else predictor.score(self.inputs.test)
        unseen = 0 if verdict.labels_only else len(held_out)
        accuracy = float(np.mean(guesses == truth)) if unseen else None
        return Outcome(
            predictor=predictor,
            labeled=replace(labeled, threshold=cutoff.threshold),
            pool=replace(pool, threshold=cutoff.threshold),
            test=test,
            share=share if len(pool.images) else None,
            held_out_accuracy=accuracy,
            held_out_count=unseen,
            comparison=self._compare(test, accuracy, out) if self.config.compare else None,
            steps=self.steps,
            seconds=seconds,
            notes=verdict.notes + (() if len(held_out) >= FEWEST_HELD_OUT else (ROUGH_CUTOFF,)),
            files=verdict.files,
        )

    def _predictor(self, model: Model, detector: Detector) -> Predictor:
        shape, classes = self.task.image_shape, self.inputs.split.classes
        uncalibrated = Cutoff(0.0, "nothing")
        return Predictor(
            model, detector, classes, shape, self.inputs.format, self.task.mirror, uncalibrated
        )

    def _train_labels_only(self, task: Task, out: Path | None) -> Model:
        """What `--method supervised` gives in as many steps, or on the same budget of images."""
        log.info("Training on the labels alone.")
        stages = planning.planned_stages(replace(self.config, batch_scale=1.0), Supervised(), task)
        steps = steps_for_images(stages, self.config.images) if self.config.images else self.steps
        name = "labels-only" if task is self.every_label else "labels-only-held-out"
        trainer = Trainer(task, stages, steps, out and out / name, self.config.checkpoint_seconds)
        return trainer.train().model

    def _compare(
        self, test: Scored | None, held_out: float | None, out: Path | None
    ) -> Comparison | None:
        ours = None if test is None else measure(test)
        if test is not None and ours is not None and ours["accuracy"] is not None:
            rival = self._predictor(self._train_labels_only(self.every_label, out), Softmax())
            theirs = measure(rival.score(test.images))
            return Comparison(
                on="test images",
                count=int(np.isin(np.asarray(test.images.labels), test.classes).sum()),
                with_pool=ours["accuracy"],
                labels_only=theirs["accuracy"],
                labels_only_auroc=theirs["auroc"],
            )
        if held_out is None:
            log.warning("compare=true needs test images or held-out labels; this run has neither.")
            return None
        rival = self._predictor(self._train_labels_only(self.task, out), Softmax())
        guesses = rival.score(self.inputs.labeled).logits[self.task.held_out].argmax(axis=1)
        accuracy = float(np.mean(guesses == self.task.held_out_labels))
        return Comparison(
            on="held-out labels", count=len(guesses), with_pool=held_out, labels_only=accuracy
        )


def _hold_out(task: Task, counts: np.ndarray, inputs: Inputs) -> Task:
    """Hide `counts[k]` random labeled images of each class k in the pool."""
    rng = np.random.default_rng(task.seed)
    drawn = [rng.permutation(np.flatnonzero(task.labels == k))[:n] for k, n in enumerate(counts)]
    rows = np.sort(np.concatenate(drawn))
    labels = task.labels.copy()
    labels[rows] = -1
    # An image that was labeled from the pool is usually still in it.
    hidden = {image.tobytes() for image in inputs.labeled.images[rows]}
    pool = np.asarray(inputs.pool.images) if hidden else ()
    copies = len(inputs.labeled) + np.flatnonzero([image.tobytes() in hidden for image in pool])
    return replace(
        task,
        labels=labels,
        held_out=rows,
        held_out_labels=task.labels[rows],
        held_out_copies=copies,
    )
