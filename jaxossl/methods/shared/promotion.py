"""Adds pool images to the labeled set, under their pseudo-labels."""

import numpy as np

from jaxossl.training.rounds import Round, Rows


def promote(run: Round, rows: Rows, pseudo_labels: Rows, balanced: bool = False) -> None:
    """Make the source "labeled" draw from the true labels and from these `rows`.

    Images promoted earlier lose their labels. With `balanced`, all classes are drawn equally often.
    """
    labels = run.task.labels.astype(np.int32)
    # Labeled images stand in for an empty pool, and must keep their labels.
    labels[rows] = np.where(labels[rows] < 0, pseudo_labels, labels[rows])
    labeled = np.flatnonzero(labels >= 0)
    weights = 1 / np.bincount(labels[labeled])[labels[labeled]] if balanced else 1.0
    run.memory |= {"labels": labels, "labeled": run.task.spread(labeled, weights)}
    run.log["promoted"] = len(labeled) - len(run.task.labeled)
