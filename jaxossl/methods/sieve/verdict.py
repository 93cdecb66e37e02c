"""The end of a sieve run: its detector, and which classifier to ship."""

from dataclasses import replace

import numpy as np

from jaxossl.calibration.calibrate import calibrate
from jaxossl.calibration.cutoff import KEEP
from jaxossl.calibration.evidence import Evidence
from jaxossl.methods.sieve.detector import ScreenThenDoubt
from jaxossl.methods.sieve.scanning import scan_as_predicted
from jaxossl.methods.sieve.screening import FEW_HELD_OUT, screen
from jaxossl.training.method import Verdict
from jaxossl.training.rounds import Round

FOREIGN_SHARE = 0.93  # above this unknown share, too little of the pool is known to learn from
# With few held-out images, screening trains some known images into the pool's unknown mode, and
# no held-out one is likely to show it. On two sets of digits they were about this part of the mode.
MISTAKEN = 0.1
FOREIGN_POOL = "Too little of the pool looks known, so the classifier was trained on labels alone."
TOO_LITTLE_GUIDANCE = (
    "These images have no upright to learn from, and few labels, so pseudo-labels could do harm. "
    "The classifier was trained on the labels alone; the pool served to find unknown images."
)


def final_verdict(run: Round) -> Verdict:
    """Screen the pool with the final model, to fit the detector that ships."""
    task, scan = run.task, scan_as_predicted(run)
    screening = screen(scan.labeled, scan.labels, scan.held_out, scan.pool)
    detector = screening.detector(scan.pool)
    if not len(task.held_out):
        return Verdict(detector=detector)

    unlabeled = task.labels[scan.rows] < 0  # without a pool, the labeled images stand in for it
    evidence = Evidence(
        held_out=detector.score(scan.held_out),
        held_out_classes=task.held_out_labels,
        held_out_logits=scan.held_out["logits"],
        pool=detector.score(scan.pool)[unlabeled],
        pool_logits=scan.pool["logits"][unlabeled],
    )
    found = calibrate(evidence)
    share, cutoff = found.share, found.calibration.cutoff(KEEP)
    # Half of the known images score below the labels' median. The calibrated share would not do
    # here, as its prior holds it down where labels are few.
    familiar = (evidence.pool <= np.median(evidence.held_out)).sum()
    foreign = 2 * (familiar + 1) < (1 - FOREIGN_SHARE) * len(evidence.pool)
    few = len(task.held_out) < FEW_HELD_OUT
    mistaken = MISTAKEN if few and not foreign else 0.0
    if not (foreign or (few and task.turns != "predict")):
        return Verdict(detector=detector, mistaken=mistaken)
    # Pseudo-labels may have harmed the classifier, so one trained on the labels alone takes its
    # place. This model stays inside the detector, to flag the unknown images.
    return Verdict(
        detector=ScreenThenDoubt(run.model, detector, cutoff.threshold, task.predicts_with_flip),
        cutoff=replace(cutoff, threshold=0.0),
        share=share,
        mistaken=mistaken,
        notes=(FOREIGN_POOL if foreign else TOO_LITTLE_GUIDANCE,),
        labels_only=True,
    )
