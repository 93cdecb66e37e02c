"""The end of a sieve run: its detector, cutoff and unknown share, and which classifier to ship."""

from dataclasses import replace

import numpy as np

from jaxossl.calibration.pool_cutoff import few_labels_cutoff
from jaxossl.calibration.share import Share, estimate_share
from jaxossl.methods.sieve.detector import ScreenThenDoubt
from jaxossl.methods.sieve.scanning import Scan, scan_as_predicted
from jaxossl.methods.sieve.screening import FEW_HELD_OUT, Screening, screen
from jaxossl.training.method import Verdict
from jaxossl.training.rounds import Round, Task

FOREIGN_SHARE = 0.93  # above this unknown share, too little of the pool is known to learn from
FOREIGN_POOL = (
    "Nearly the whole pool looks unlike the labeled images, so the classifier was trained on the "
    "labels alone. Either the pool holds no known class, or it comes from another camera or "
    "pipeline than the labels. In that case, label some images from the pool itself."
)
TOO_LITTLE_GUIDANCE = (
    "These images have no upright to learn from, and few labels, so pseudo-labels could do harm. "
    "The classifier was trained on the labels alone; the pool served to find unknown images."
)


def final_verdict(run: Round) -> Verdict:
    """Screen the pool with the final model, and calibrate its detector on the held-out images."""
    task, scan = run.task, scan_as_predicted(run)
    screening = screen(scan.labeled, scan.labels, scan.held_out, scan.pool)
    detector, share = screening.detector(scan.pool), _unknown_share(task, scan, screening)

    foreign = share.estimate > FOREIGN_SHARE and share.low > 0.5
    looks_known = (task.labels[scan.rows] < 0) & (screening.p_unknown < 0.5) & (not foreign)
    pool_scores = detector.score(scan.pool)
    cutoff = few_labels_cutoff(detector.score(scan.held_out), pool_scores[looks_known])

    unguided = task.turns != "predict" and len(task.held_out) < FEW_HELD_OUT
    if cutoff is None or not (foreign or unguided):
        return Verdict(detector=detector, cutoff=cutoff, share=share)
    # Pseudo-labels may have harmed the classifier, so one trained on the labels alone takes its
    # place. This model stays inside the detector, to flag the unknown images.
    return Verdict(
        detector=ScreenThenDoubt(run.model, detector, cutoff.threshold, task.mirror),
        cutoff=replace(cutoff, threshold=0.0),
        share=share,
        notes=(FOREIGN_POOL if foreign else TOO_LITTLE_GUIDANCE,),
        labels_only=True,
    )


def _unknown_share(task: Task, scan: Scan, screening: Screening) -> Share:
    """The mean probability of being unknown, kept within the interval from the held-out images."""
    interval = estimate_share(
        known_scores=screening.held_out_log_odds,
        known_classes=task.held_out_labels,
        pool_scores=screening.pool_log_odds,
        pool_classes=scan.pool["logits"].argmax(axis=1),
    )
    estimate = np.clip(screening.p_unknown.mean(), interval.low, interval.high)
    return replace(interval, estimate=float(estimate))
