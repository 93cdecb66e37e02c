"""OSP, ProSub, SCOMatch and BDMatch from their formulas, as in oracles.py.

Where a method draws at random, the oracle takes the same uniform numbers from the batch's key.
"""

from math import exp, gamma, log

import jax
import numpy as np

from tests.methods import oracles, toy
from tests.methods.oracles import ce, fix, gates, mean, sharpened_kl
from tests.methods.toy import cos, softmax


def memory_of(name, task, rng, seen):
    """A state in mid-run. Without `seen`, OSP's banks are empty and SCOMatch adapts at once."""
    if name == "osp":
        counts = np.int32([0, 3, 6, 2][: task.classes]) * seen
        banks = np.float16(rng.normal(size=(task.classes, 6, toy.WIDTH)))
        return {"banks": banks * (np.arange(6) < counts[:, None])[..., None], "bank counts": counts}
    if name == "prosub":
        means = np.float32(rng.normal(size=(task.classes, toy.WIDTH)))
        return {"means": means, "betas": np.float32([[9, 2], [3, 3]])}
    if name == "scomatch":
        return {
            "pool": np.float32(np.arange(200) < (150 if seen else 100)),  # periods of 3 and of 2
            "queue": rng.integers(256, size=(256, *toy.SHAPE), dtype=np.uint8),
            "queue scores": np.float32(rng.uniform(0.9, 1, 256)),
            "sure counts": np.float32([20, 17]),
            "unknown threshold": np.float32(0.76),
        }
    if name == "bdmatch":
        return {"prior": np.float32(rng.uniform(0.05, 0.4, task.classes))}
    return {}


def uniform(key, count):
    return np.asarray(jax.random.uniform(key, (count,)))


def ema(old, new, x):
    weight = 10 / (10 + int(x.step))
    return (1 - weight) * old + weight * new


def sigmoid(value):
    return 1 / (1 + exp(-value))


def osp(f, g, x, memory):
    labeled = f(x["labeled"], x["weak"])[0]
    [again], [strong] = f(x["labeled"]), f(x["strong"])
    turned = f(*(np.array([np.rot90(image, k) for image in x["upright"]]) for k in range(4)))
    labels, keys, counts = x.labels["labeled"], jax.random.split(x.key, 4), memory["bank counts"]

    def pruned_p(key, features, classes):
        filled, rows = [k for k, count in enumerate(counts) if count], []
        for z, k, u in zip(features, classes, uniform(key, len(features)), strict=True):
            if filled:
                k = k if counts[k] else filled[0]
                b = memory["banks"][k, int(u * counts[k])]
                z = z - 0.6 * (z @ b) / (b @ b) * b
            rows.append(z)
        return f.p(np.array(rows))

    def uda(teacher, student, drawn=1):
        kl, sure = sharpened_kl(teacher, student)
        return mean(kl[sure * drawn > 0])

    pruned = pruned_p(keys[0], again, labels)
    pruned_strong = pruned_p(keys[1], strong, f.p(strong).argmax(axis=1))
    labeled_target, weak_target = map(g.p, g(x["labeled"], x["weak"]))
    ramp = min(1, x.progress * 100_000 / 40_000)
    return {
        "supervised": ce(f.p(labeled), labels) / 2,
        "pruned_supervised": ce(pruned, labels) / 2,
        "matching": oracles.matching(f, labeled, labels),
        "rotation": mean([ce(f.p(z, "turn"), [k] * len(z)) for k, z in enumerate(turned)]),
        "matching_entropy": ramp * oracles.matching_entropy(f, turned[0]),
        "consistency": ramp * uda(weak_target, pruned_strong, x.drawn["weak"]) / 2,
        "labeled_consistency": ramp * uda(labeled_target, pruned) / 2,
    }


def subspace_cosine(z, means):
    """By least squares, where the method takes a QR decomposition."""
    return cos(z, np.linalg.lstsq(means.T, z, rcond=None)[0] @ means)


def prosub(f, g, x, memory):
    views, labels = (x["labeled"], x["weak"], x["strong"]), x.labels["labeled"]
    (labeled, weak, strong), fixed = f(*views), g(*views)[1]
    means, betas = memory["means"].copy(), memory["betas"]

    def p_known(s, epsilon):
        a, b = (
            0.5 * gamma(p + q) / gamma(p) / gamma(q) * s ** (p - 1) * (1 - s) ** (q - 1)
            for p, q in betas
        )
        return a / (a + b + epsilon)

    def fit(scores, weights):
        m = np.average(scores, weights=weights)
        n = m * (1 - m) / np.average((np.array(scores) - m) ** 2, weights=weights) - 1
        return m * n, (1 - m) * n

    s = [subspace_cosine(z, means) for z in weak]
    draws = zip(uniform(x.key, len(s)), s, strict=True)
    known, started = gates([u < p_known(v, 0.1) for u, v in draws]), x.progress * 2**19 > 50_000
    pairs = zip(f.linear(strong, "projection"), fixed, strict=True)

    rho = np.array([p_known(value, 1e-8) for value in s])
    labeled_s = [subspace_cosine(z, means) for z in labeled]
    fits = fit(labeled_s + s, [1] * len(labeled) + list(rho)), fit(s, 1 - rho)
    memory["betas"] = ema(betas, np.array(fits), x)
    for k in set(labels):
        memory["means"][k] = ema(means[k], labeled[labels == k].mean(axis=0), x)
    return {
        "supervised": ce(f.p(labeled), labels),
        "self_supervision": 10 * mean([1 - cos(h, z) for h, z in pairs]),
        "pseudo_label": started * fix(g.p(fixed), f.p(strong), 0.95, known),
        "subspace": started * mean((1 - 2 * known) * s),
    }


def scomatch(f, g, x, memory, both=False):
    step, size = int(x.step), len(x["labeled"])
    if step % (memory["pool"].sum() // (2 * len(x["weak"]))) == 0:
        known, unknown = memory["sure counts"]
        memory["unknown threshold"] = min(0.95, max(0.75, 0.95 * unknown / known))
        memory["sure counts"] = np.zeros(2)
    slots = np.argsort(-uniform(x.key, 256)[:step])[:size]
    views = x["labeled"], memory["queue"][slots] / 255
    views += tuple(x[view] for view in ("open weak", "open strong", "weak", "strong"))
    labeled, queue, a_w, a_s, _, b_s = (f.p(z, "open") for z in f(*views))
    _, _, a, _, b, _ = (g.p(z, "open") for z in g(*views))
    extra = a.shape[1] - 1

    def closed(r):
        return r[:, :extra] / r[:, :extra].sum(axis=1, keepdims=True)

    needed = [0.95] * extra + [memory["unknown threshold"]]
    sure = gates([max(r) >= needed[r.argmax()] for r in a])
    open_set = [fix(a, student, 0, sure) for student in ((a_s, a_w) if both else (a_s,))]
    terms = {
        "supervised": ce(labeled, x.labels["labeled"]),
        "queue": mean(gates(memory["queue scores"][slots] < 0.95) * -np.log(queue[:, extra])),
        "open_set": mean(open_set),
        "closed_set": fix(closed(b), closed(b_s), 0.95, gates([r.argmax() < extra for r in b])),
    }
    least = min(range(len(a)), key=lambda n: max(a[n, :extra]))
    memory["queue"][step] = np.round(255 * x["open weak"][least])
    memory["queue scores"][step] = max(a[least, :extra])
    for r in a:
        memory["sure counts"][int(r.argmax() == extra)] += max(r) > 0.95
    return terms


def label_specific(f, *views, train=True, update=True):
    """For each view: the pooled features, the balanced logits and the standard ones."""
    own, head = f.params["backbone"], f.params["specific"]
    maps = np.concatenate(views).reshape(-1, 4, 3) @ own["backbone"]["dense"]["kernel"]
    tokens = f.normalise(maps.reshape(-1, 8), "backbone", own["bn"], train, update)
    tokens = np.where(tokens > 0, tokens, 0.1 * tokens).reshape(maps.shape)
    pooled, queries = np.tanh(maps).mean(axis=1), f.linear(head["queries"], "specific", "query")
    logits = np.zeros((2, len(maps), len(queries)))
    for n, k in np.ndindex(logits.shape[1:]):
        keys, feature = f.linear(tokens[n], "specific", "key"), pooled[n].copy()
        for part in np.split(np.arange(8), 4):
            feature[part] += softmax(keys[:, part] @ queries[k, part] / 2**0.5) @ tokens[n][:, part]
        feature = (feature - feature.mean()) / np.sqrt(feature.var() + 1e-6)
        feature = feature * head["norm"]["scale"] + head["norm"]["bias"]
        for branch, w in enumerate((f.params["logits"], f.params["standard"])):
            logits[branch, n, k] = feature @ w["for"][:, k] + w["bias"][k]
            logits[branch, n, k] -= feature @ w["against"][:, k] + w["bias"][len(queries) + k]
    ends = np.cumsum([len(view) for view in views])[:-1]
    return list(zip(*(np.split(part, ends) for part in (pooled, *logits)), strict=True))


def bdmatch(f, g, x, memory):
    views, labels = (x["labeled"], x["weak"], x["strong"]), x.labels["labeled"]
    (labeled, _, strong), weak = label_specific(f, *views), label_specific(g, *views)[1]

    def bce(logit, target):
        return -log(sigmoid(logit if target else -logit))

    def supervised(logits):
        rows = zip(logits, labels, strict=True)
        return mean([sum(bce(value, k == y) for k, value in enumerate(row)) for row, y in rows])

    def pseudo(teacher, student):
        p, total = np.vectorize(sigmoid)(teacher), 0
        for row, logits, positive in zip(p, student, gates(p.max(axis=1) >= 0.99), strict=True):
            for k, value in enumerate(logits):
                if positive or row[k] <= 0.01:
                    total += bce(value, positive and k == row.argmax())
        return (x.progress >= 1024 / 2**18) * total / len(p)

    pi = memory["prior"] = ema(memory["prior"], np.vectorize(sigmoid)(weak[1]).mean(axis=0), x)
    terms = {
        "supervised": supervised(labeled[1] - 0.5 * log(len(pi) - 1)),
        "standard": supervised(labeled[2]),
        "pseudo_label": pseudo(weak[1] - 0.5 * np.log(pi / (1 - pi)), strong[1]),
        "standard_pseudo_label": pseudo(weak[2], strong[2]),
    }
    if "upright" in x.images:
        turned = (np.array([np.rot90(image, k) for image in x["upright"]]) for k in range(4))
        turned = enumerate(label_specific(f, *turned, update=False))
        terms["rotation"] = mean([ce(f.p(z, "turn"), [k] * len(z)) for k, (z, _, _) in turned])
    return terms
