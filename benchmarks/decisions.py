"""How well the known-or-unknown decision holds on frozen features, as Markdown tables.

    python benchmarks/decisions.py clothing.npz caltech101.npz steel.npz cifar10.npz

embed_collection.py writes those files. A figure is a mean over seeds, in percent.
"""

import argparse
import json
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
from situations import SITUATIONS, SOURCES, draw
from sklearn.metrics import roc_auc_score

import jaxossl
from jaxossl.frozen import fit_frozen
from jaxossl.frozen.classifier import regress
from jaxossl.review.suggest import suggest
from jaxossl.vectors import unit

SUGGESTED = {"suggest": False, "suggest, new classes named": True}
ROUNDS, SURE = 3, 0.98


def figures(scores, flagged, guesses, p_correct, truth):
    """Of a test set, whose `truth` is below 0 for an unknown class."""
    known, sure = truth >= 0, p_correct >= SURE
    found = {
        "accuracy": (guesses == truth)[known].mean(),
        "rejected": flagged[known].mean(),
        "sure": sure.mean(),
        "sure_and_right": (sure & (guesses == truth)).mean(),
    }
    if (truth == 0).any():
        found["class_0_rejected"] = flagged[truth == 0].mean()
    if not known.all():
        found["auroc"] = roc_auc_score(~known, scores)
        found["caught"] = flagged[~known].mean()
        found["ideal"] = (scores[~known] > np.quantile(scores[known], 0.95)).mean()
    return found


def measure(situation, seed, with_bounds=False):
    """One run's figures, as fractions. The truth of pool and test is read only after the fit."""
    labeled, labels, pool, test = (
        getattr(situation, name) for name in ("labeled", "labels", "pool", "test")
    )
    fit = fit_frozen(labeled, labels, pool, situation.declared_unknown, seed)
    logits, scores = fit.apply(test)
    p_correct, truth = fit.calibration.p_correct(logits, scores), situation.test_truth
    found = figures(scores, scores > fit.cutoff.threshold, logits.argmax(1), p_correct, truth)
    found["held_out"] = fit.held_out_accuracy
    found["kept_covered"] = fit.cutoff.kept_low <= 1 - found["rejected"] <= fit.cutoff.kept_high
    found["told_of_source"] = any("source" in note for note in fit.notes)
    if len(pool):
        share = (situation.pool_truth < 0).mean()
        found["share_error"] = abs(fit.share.estimate - share)
        found["share_covered"] = fit.share.low <= share <= fit.share.high
    if with_bounds:
        known = situation.pool_truth >= 0
        every = np.concatenate([labeled, pool[known]]), np.r_[labels, situation.pool_truth[known]]
        for name, (x, y) in {"labels_alone": (labeled, labels), "every_label": every}.items():
            kernel, bias = regress(unit(x), y, 100.0)
            found[name] = ((unit(test) @ kernel + bias).argmax(1) == truth)[truth >= 0].mean()
    return found


def after_suggest(situation, seed, names_new_classes):
    """Answer three rounds of `suggest`, each with two questions for every class there is."""
    for _ in range(ROUNDS):
        pool, truth, declared = situation.pool, situation.pool_truth, situation.declared_unknown
        images = np.concatenate([situation.labeled, pool[declared]])
        names = [*map(str, situation.labels), *["unknown"] * declared.sum()]
        with tempfile.TemporaryDirectory() as run:
            jaxossl.fit((images, names), pool, seed=seed, out=run)
            asked = suggest(Path(run), 2 * len(np.unique(truth)), Path(run))["path"]
        rows = np.array([int(row) for row in asked])
        if names_new_classes:
            situation = _with_known(situation, np.unique(truth[rows][truth[rows] < 0]))
        known = rows[situation.pool_truth[rows] >= 0]
        situation = replace(
            situation,
            labeled=np.concatenate([situation.labeled, pool[known]]),
            labels=np.r_[situation.labels, situation.pool_truth[known]],
            declared_unknown=declared | np.isin(np.arange(len(pool)), np.setdiff1d(rows, known)),
        )
    return situation


def _with_known(situation, new_classes):
    def renumbered(truth):
        numbers = situation.labels.max() + 1 + np.searchsorted(new_classes, truth)
        return np.where(np.isin(truth, new_classes), numbers, truth)

    pool, test = renumbered(situation.pool_truth), renumbered(situation.test_truth)
    return replace(situation, pool_truth=pool, test_truth=test)


def run(collection, kind, per_class, seed):
    if kind in SUGGESTED:
        start = draw(collection, "As it comes", per_class, seed)
        return measure(after_suggest(start, seed, SUGGESTED[kind]), seed)
    return measure(draw(collection, kind, per_class, seed), seed, kind == "As it comes")


def means(runs):
    """In percent. What no run measured is NaN."""
    names = {name for found in runs for name, value in found.items() if value is not None}
    mean = defaultdict(lambda: np.nan)
    for name in names:
        mean[name] = 100 * np.mean([found[name] for found in runs if found.get(name) is not None])
    mean["of_ideal"] = 100 * mean["caught"] / (mean["ideal"] or np.nan)
    mean["right_if_sure"] = 100 * mean["sure_and_right"] / (mean["sure"] or np.nan)
    return mean


COLUMNS = {
    "Accuracy (held out)": "{accuracy:.1f} ({held_out:.1f})",
    "Labels alone, every label": "{labels_alone:.1f}, {every_label:.1f}",
    "AUROC": "{auroc:.1f}",
    "Known rejected (class 0)": "{rejected:.1f} ({class_0_rejected:.0f})",
    "Caught (of ideal)": "{caught:.0f} ({of_ideal:.0f})",
    "Share's error": "{share_error:.0f}",
    "Intervals hold: share, kept": "{share_covered:.0f}, {kept_covered:.0f}",
    "Sure (right)": "{sure:.0f} ({right_if_sure:.1f})",
    "Told of source": "{told_of_source:.0f}",
}


def table_row(names, runs):
    cells = [cell.format_map(means(runs)).replace("nan", "–") for cell in COLUMNS.values()]
    return "| " + " | ".join([*map(str, names), *cells]) + " |"


def table_head(names):
    return "| " + " | ".join([*names, *COLUMNS]) + " |\n" + "|---" * len([*names, *COLUMNS]) + "|"


def load(path):
    """A file with only `embeddings` and `labels` serves for the situations that need no more."""
    arrays = dict(np.load(path))
    return {k: x.astype(np.float32) if x.dtype.kind == "f" else x for k, x in arrays.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("collections", nargs="+", type=Path)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--labels", type=int, nargs="+", default=[2, 5, 10])
    parser.add_argument("--only", nargs="+", choices=[*SITUATIONS, *SUGGESTED])
    parser.add_argument("--json", type=argparse.FileType("a"), help="Add each run's figures here.")
    options = parser.parse_args()

    print(table_head(["Collection", "Situation", "Labels"]))
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    for path in options.collections:
        collection = load(path)
        for kind in options.only or [*SITUATIONS, *SUGGESTED]:
            if "copies" not in collection and kind.split()[0] in ("Near-copies", *SOURCES):
                continue
            for per_class in options.labels:
                runs = [run(collection, kind, per_class, seed) for seed in seeds]
                names = [path.stem, kind, per_class]
                print(table_row(names, runs), flush=True)
                if options.json:
                    print(json.dumps([names, runs], default=float), file=options.json, flush=True)


if __name__ == "__main__":
    main()
