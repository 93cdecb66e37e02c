"""Moves pool images among the labeled ones, under guessed labels."""

import numpy as np

from jaxossl.training.rounds import Round, Rows


def promote(run: Round, rows: Rows, guesses: Rows, balanced: bool = False) -> None:
    """From now on, "labeled" draws from the true labels and these guesses; earlier ones lapse.

    With `balanced`, every class is drawn equally often.
    """
    labels = run.task.labels.astype(np.int32)
    # Labeled images stand in for an empty pool, and must keep their labels.
    labels[rows] = np.where(labels[rows] < 0, guesses, labels[rows])
    labeled = np.flatnonzero(labels >= 0)
    weights = 1 / np.bincount(labels[labeled])[labels[labeled]] if balanced else 1.0
    run.memory |= {"labels": labels, "labeled": run.task.spread(labeled, weights)}
    run.log["promoted"] = len(labeled) - len(run.task.labeled)
