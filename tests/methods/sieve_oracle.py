"""Sieve from the formulas in its documentation, in float64 and one image at a time.

The letters are the documentation's: u is the probability of being unknown, q the pseudo-label, w
its weight and t the progress of the run. An image is a dict of a network's outputs for it.
"""

from math import exp, log
from statistics import fmean, pvariance

import jax
import numpy as np
import scipy.optimize
from sklearn.mixture import GaussianMixture


def sigmoid(z):
    return (1 + np.tanh(z / 2)) / 2


def normalised(values):
    return values / sum(values)


def loss(f, g, x, memory, rotation_task=True):
    """The arguments are those of the oracles in `oracles`."""
    views = [x["light"], x["heavy"], x["pool"]]
    if rotation_task:
        angles = np.asarray(jax.random.randint(x.key, (len(x["upright"]),), 0, 4))
        assert set(angles) == {0, 1, 2, 3}
        views.append([np.rot90(image, k) for image, k in zip(x["upright"], angles, strict=True)])
    light, heavy, pool, *rotated = f(*views)

    def binary_cross_entropy(z, target):
        p = sigmoid(f.linear(z, "unknown")[0])
        return -target * log(p) - (1 - target) * log(1 - p)

    supervised, pseudo_label, unknown = [], [], []
    for z, label in zip([*light, *heavy], [*x.labels["light"], *x.labels["heavy"]], strict=True):
        supervised.append(-log(f.p(z)[label]))
        unknown.append(binary_cross_entropy(z, 0))
    for z, row in zip(pool, x.rows["pool"], strict=True):
        pseudo_label.append(-memory["w"][row] * memory["q"][row] @ np.log(f.p(z)))
        unknown.append(binary_cross_entropy(z, memory["u"][row]))
    terms = {
        "supervised": fmean(supervised),
        "pseudo_label": 2 * x.progress * fmean(pseudo_label),
        "unknown": fmean(unknown),
    }
    if rotation_task:
        pairs = zip(rotated[0], angles, strict=True)
        terms["turn"] = fmean(-log(f.p(z, "turn")[k]) for z, k in pairs)
    return terms


def unit(vector):
    return vector / np.sqrt(vector @ vector)


def predicted(image):
    return image["logits"].argmax()


def precision(deviations, ridge):
    covariance = sum(np.outer(d, d) for d in deviations) / len(deviations)
    mean_eigenvalue = np.linalg.eigvalsh(covariance).mean()
    return np.linalg.inv(covariance + ridge * mean_eigenvalue * np.eye(len(covariance)))


def four_scores(labeled, labels, pool, use_head):
    """A function from an image to its distance, direction, energy and unknown logit."""
    known = [(unit(image["features"]), k) for image, k in zip(labeled, labels, strict=True)]
    means = {c: np.mean([v for v, k in known if k == c], axis=0) for c in set(labels)}
    within = precision([v - means[k] for v, k in known], 0.01 + 0.2 * len(means[0]) / len(known))

    def residual(image):
        return unit(image["features"]) - means[predicted(image)]

    vectors = [unit(image["features"]) for image in pool]
    direction = precision(vectors - np.mean(vectors, axis=0), 0.01)
    direction = direction @ np.mean([residual(image) for image in pool], axis=0)

    def scores(image):
        v = unit(image["features"])
        return [
            log(min((v - mean) @ within @ (v - mean) for mean in means.values())),
            residual(image) @ direction,
            -log(sum(exp(logit) for logit in image["logits"])),
            image["unknown"][0] if use_head else 0.0,
        ]

    return scores


def graph_score(labeled, labels, pool):
    """A function from an image to −log of its mean diffusion kernel to the closest class."""
    centre = np.mean([image["features"] for image in pool], axis=0)
    nodes = np.array([unit(image["features"] - centre) for image in pool])

    def links(image, without=None):
        cosines = nodes @ unit(image["features"] - centre)
        nearest = [n for n in np.argsort(-cosines) if n != without][:10]
        return normalised(np.exp(10 * cosines) * np.isin(range(len(pool)), nearest))

    edges = np.array([links(image, without=n) for n, image in enumerate(pool)])
    edges = (edges + edges.T) / 2
    scale = np.diag(edges.sum(axis=1) ** -0.5)
    kernel = np.linalg.inv(np.eye(len(pool)) - 0.8 * scale @ edges @ scale)
    known = [(image, k, kernel @ links(image)) for image, k in zip(labeled, labels, strict=True)]

    def score(image):
        own = links(image)
        closest = max(
            fmean(own @ reach for other, k, reach in known if k == c and other is not image)
            for c in set(labels)
        )
        return -log(1e-3 / len(pool) + closest)

    return score


def fit_cost(theta, pool, held_out, labeled):
    """Each set is a list of (an image's standardised scores, its predicted class)."""

    def chances(images):
        return [(sigmoid(theta[0] + theta[1:] @ scores), k) for scores, k in images]

    pool, held_out, labeled, n = chances(pool), chances(held_out), chances(labeled), len(held_out)
    mean_u = fmean(u for u, _ in pool)
    cost = 0.1 * max(1, 12 / n) * mean_u + fmean(u for u, _ in labeled)
    cost += 0.001 * sum(theta[1:] ** 2) + len(theta) * pvariance(theta[1:]) / n
    for c in {k for _, k in held_out}:
        in_pool, spies = ([1 - 0.65 * u for u, k in part if k == c] for part in (pool, held_out))
        weight = fmean([len(spies) / n, len(in_pool) / len(pool)])
        cost += weight * (log(fmean([*in_pool, 1 - 0.65 * mean_u])) - fmean(map(log, spies)))
    return cost


def unknown_chances(labeled, labels, held_out, pool, use_head, by_gap=False):
    """u for each pool image. With `by_gap`, the pool's two modes calibrate the fitted mix."""
    four = four_scores(labeled, labels, pool, use_head)
    fifth = [graph_score(labeled, labels, pool)] if len(held_out) < 50 else []
    sets = pool, held_out, labeled
    raw = [[four(image) + [score(image) for score in fifth] for image in part] for part in sets]
    centre = np.mean(raw[0], axis=0)
    spread = np.std(raw[0], axis=0) + 1e-3 * np.std(np.concatenate(raw), axis=0) + 1e-6
    standardised = tuple(
        [((s - centre) / spread, predicted(image)) for s, image in zip(scores, part, strict=True)]
        for scores, part in zip(raw, sets, strict=True)
    )
    theta = scipy.optimize.minimize(
        fit_cost,
        np.r_[-1.0, np.full(len(centre), 0.5)],
        standardised,
        "SLSQP",
        bounds=[(None, None)] + [(0, None)] * len(centre),
        tol=1e-12,
    ).x
    z = np.array([theta[0] + (theta[1:] + 1e-3) @ scores for scores, _ in standardised[0]])
    if not by_gap:
        return sigmoid(z)
    modes = GaussianMixture(2, covariance_type="tied", tol=1e-12, random_state=0).fit(z[:, None])
    return modes.predict_proba(z[:, None])[:, modes.means_.argmax()]


def pseudo_labels(pool, u, labels, t, threshold=0.9, temperature=0.3):
    """q and w for each pool image, and the confidence that a pseudo-label needed."""

    def known_mean(values):
        return sum((1 - a) * value for a, value in zip(u, values, strict=True)) / sum(1 - u)

    p = [normalised(np.exp(image["logits"])) for image in pool]
    ratios = [fmean(labels == c) / share for c, share in enumerate(known_mean(p))]
    pull = np.array([min(2, max(0.5, ratio)) ** (1 - t) for ratio in ratios])
    p = [normalised(row * pull) for row in p]
    needed = min(threshold, known_mean([max(row) for row in p]))
    q = [normalised(row ** (1 / temperature)) for row in p]
    w = [(1 - a) ** 2 if max(row) >= needed else 0 for a, row in zip(u, p, strict=True)]
    return np.array(q), np.array(w), needed
