"""Each baseline's loss from its paper's formulas, one image at a time, at the default settings.

An oracle gets the network twice: `f` is differentiated, and `g` gives whatever must carry no
gradient. `x` is the batch and `memory` the method's state.
"""

from math import exp, log

import numpy as np

from tests.methods.toy import cos, softmax

mean = np.mean


def gates(conditions):
    """A mask must both pass and block rows, or the test would not see it."""
    assert any(conditions) and not all(conditions)
    return np.array(conditions, float)


def ce(p, labels):
    return mean([-log(row[k]) for row, k in zip(p, labels, strict=True)])


def entropy(p):
    return -sum(value * log(value) for value in p)


def soft_ce(targets, p):
    return np.array([-(q * np.log(row)).sum() for q, row in zip(targets, p, strict=True)])


def fix(teacher, student, threshold, drawn=1):
    sure = gates([max(p) >= threshold for p in teacher]) if threshold else 1
    losses = [-log(s[t.argmax()]) for t, s in zip(teacher, student, strict=True)]
    return mean(sure * drawn * np.array(losses))


def sharpened_kl(teacher, student):
    targets = [p**2.5 / sum(p**2.5) for p in teacher]
    kl = soft_ce(targets, student) - [entropy(q) for q in targets]
    return kl, gates([max(p) >= 0.8 for p in teacher])


def ova(outlier, inlier, labels):
    hardest = [max(-np.log(np.delete(o, k))) for o, k in zip(outlier, labels, strict=True)]
    return ce(inlier, labels) + mean(hardest)


def contrast(first, second, temperature, weight):
    views, n, total = [*first, *second], len(first), []
    for a, anchor in enumerate(views):
        others = [b for b in range(2 * n) if b != a]
        p = softmax(np.array([cos(anchor, views[b]) for b in others]) / temperature)
        weights = np.array([weight(a % n, b % n) for b in others], float)
        total.append(-weights @ np.log(p) / weights.sum())
    return mean(total)


def meta(params, *inputs):
    hidden = np.concatenate(inputs) @ np.concatenate(params["hidden"]) + params["hidden_bias"]
    return 1 / (1 + exp(-np.maximum(hidden, 0) @ params["out"] - params["out_bias"][0]))


def gauss(ratio):
    return exp(-5 * (1 - min(1, ratio)) ** 2)


def supervised(f, g, x, memory):
    images = np.concatenate(f(x["light"], x["heavy"]))
    return {"supervised": ce(f.p(images), [*x.labels["light"], *x.labels["heavy"]])}


def pseudolabel(f, g, x, memory):
    [labeled], [pool] = f(x["labeled"]), f(x["weak"], update=False)
    pseudo = fix(g.p(g(x["weak"])[0]), f.p(pool), 0.95, x.drawn["weak"])
    return {
        "supervised": ce(f.p(labeled), x.labels["labeled"]),
        "pseudo_label": min(1, x.progress / 0.4) * pseudo,
    }


def fixmatch(f, g, x, memory):
    views = x["labeled"], x["weak"], x["strong"]
    (labeled, _, strong), weak = f(*views), g(*views)[1]
    return {
        "supervised": ce(f.p(labeled), x.labels["labeled"]),
        "pseudo_label": fix(g.p(weak), f.p(strong), 0.95, x.drawn["weak"]),
    }


def uda(f, g, x, memory, head="logits"):
    views = x["labeled"], x["weak"], x["strong"]
    (labeled, _, strong), weak = f(*views), g(*views)[1]
    kl, sure = sharpened_kl(g.p(weak, head), f.p(strong, head))
    return {
        "supervised": ce(f.p(labeled, head), x.labels["labeled"]),
        "consistency": mean(sure * kl),
    }


def openmatch(f, g, x, memory):
    both, labels = np.concatenate([x["flipped"], x["labeled"]]), [*x.labels["labeled"]] * 2
    labeled, first, second = f(both, x["first"], x["second"])
    first, second = f.two_way(first), f.two_way(second)
    pairs = np.concatenate([first, second], axis=1).reshape(2, -1).T
    terms = {
        "supervised": ce(f.p(labeled), labels),
        "one_vs_all": ova(*f.two_way(labeled), labels),
        "entropy": 0.1 * mean([entropy(pair) for pair in pairs]),
        "consistency": 0.5 * ((first - second) ** 2).sum() / len(x["first"]),
    }
    if "strong" in x.images:
        weak, strong = g(x["weak"], x["strong"])[0], f(x["weak"], x["strong"])[1]
        terms["pseudo_label"] = fix(g.p(weak), f.p(strong), 0, x.drawn["weak"])
    return terms


def iomatch(f, g, x, memory, align=False):
    views, labels = (x["labeled"], x["weak"], x["strong"]), x.labels["labeled"]
    (labeled, _, strong), weak = f(*views), g(*views)[1]
    p, (outlier, inlier) = g.p(weak), g.two_way(g.project(weak))
    if align:
        memory["recent"][int(x.step) - 128] = p.mean(axis=0)
        p = np.array([row / sum(row) for row in p / (memory["recent"].mean(axis=0) + 1e-6)])
    q = [np.array([*(p[n] * inlier[n]), p[n] @ outlier[n]]) for n in range(len(p))]
    known = gates([max(row) >= 0.95 for row in p]) * gates([row[-1] < 0.5 for row in q])
    decided = gates([max(row) >= 0.5 for row in q]) * (x.progress >= 1024 / 2**18)
    return {
        "supervised": ce(f.p(labeled), labels),
        "one_vs_all": ova(*f.two_way(f.project(labeled)), labels),
        "inlier": mean(known * soft_ce(p, f.p(strong))),
        "open_set": mean(decided * soft_ce(q, f.p(f.project(strong), "open"))),
    }


def matching(f, labeled, labels):
    """Where T2T draws a class, the tests make it take the last one allowed."""
    classes, pairs, targets = range(f.p(labeled).shape[1]), [], []
    for z, y in zip(labeled, labels, strict=True):
        hard = max((k for k in classes if k != y), key=lambda k: f.p(z)[k])
        for k in [y, hard, *[k for k in classes if k not in (y, hard)][-1:]]:
            pairs.append((z, k))
            targets.append(int(k == y))
    return ce([(1 - m, m) for m in f.match(pairs)], targets)


def matching_entropy(f, pool):
    pairs = []
    for z, p in zip(pool, f.p(pool), strict=True):
        pairs += [(z, p.argmax()), (z, [k for k in range(len(p)) if k != p.argmax()][-1])]
    return mean([entropy([m, 1 - m]) for m in f.match(pairs)])


def t2t(f, g, x, memory):
    views = [x[view] for view in ("labeled", "weak", "strong") if view in x.images]
    labeled, *kept = f(*views)
    turned = f(*(np.array([np.rot90(image, k) for image in x["upright"]]) for k in range(4)))
    terms = {
        "supervised": ce(f.p(labeled), x.labels["labeled"]),
        "matching": matching(f, labeled, x.labels["labeled"]),
        "rotation": mean([ce(f.p(z, "turn"), [k] * len(z)) for k, z in enumerate(turned)]),
    }
    if kept:
        ramp = min(1, x.progress * 200_000 / 40_000)
        terms["matching_entropy"] = ramp * matching_entropy(f, turned[0])
        kl, sure = sharpened_kl(g.p(g(*views)[1]), f.p(kept[1]))
        terms["consistency"] = ramp * mean(kl[sure * x.drawn["weak"] > 0])
    return terms


def uasd(f, g, x, memory):
    labeled, pool, validation = f(x["labeled"], x["pool"], x["validation"])
    q = [row / max(1, sum(row)) for row in memory["sums"]]
    seen = [max(q[row]) for row in x.rows["validation"] if max(q[row]) > 0]
    rows, p = [*x.rows["labeled"], *x.rows["pool"]], [*f.p(labeled), *f.p(pool)]
    sure = gates([max(q[row]) >= (mean(seen) if seen else 0.9) for row in rows])
    kept = [n for n, row in enumerate(rows) if sure[n] and row not in x.rows["validation"]]
    weight = gauss(x.progress * 500 / 200) if x.progress * 500 >= 100 else 0
    for row, prediction in zip([*rows, *x.rows["validation"]], [*p, *f.p(validation)], strict=True):
        memory["sums"][row] += prediction
    return {
        "supervised": ce(f.p(labeled), x.labels["labeled"]),
        "distillation": weight * mean(soft_ce([q[row] for row in rows], p)[kept]),
    }


def ds3l(f, g, x, memory, trial=False):
    one, two = (
        [x[f"{'trial ' * trial}{view} {part}"] for part in ("labeled", "pool")]
        for view in ("first", "second")
    )
    (labeled, first), second, target = f(*one), f(*two)[1], g.p(g(*one)[1])
    weights = [meta(memory["meta"]["params"], p) for p in (f.p(first) if trial else target)]
    gaps = [mean((p - q) ** 2) for p, q in zip(f.p(second), target, strict=True)]
    share = len(labeled) / (len(labeled) + len(first))
    return {
        "supervised": share * ce(f.p(labeled), x.labels["first labeled"]),
        "consistency": 10 * gauss(x.progress) * np.average(gaps, weights=weights),
    }


def ccssl(f, g, x, memory):
    views = x["labeled"], x["weak"], x["strong"], x["cropped"]
    (labeled, _, strong, cropped), p = f(*views), g.p(g(*views)[1])
    pushed = gates([max(row) >= 0.9 for row in p])

    def weight(i, j):
        alike = p[i].argmax() == p[j].argmax() and pushed[i] and pushed[j]
        return 1 if i == j else alike * max(p[i]) * max(p[j])

    return {
        "supervised": ce(f.p(labeled), x.labels["labeled"]),
        "pseudo_label": fix(p, f.p(strong), 0.95),
        "contrastive": contrast(f.project(strong, 0.1), f.project(cropped, 0.1), 0.07, weight),
    }


def orca(f, g, x, memory):
    """Where ORCA draws a partner, the tests make it take the last one allowed."""
    z = np.concatenate(f(x["labeled"], x["pool"]))
    again = softmax(f.cosine_logits(np.concatenate(f(x["labeled again"], x["pool again"]))))
    logits, labels, agreement = f.cosine_logits(z), x.labels["labeled"], []
    for i, p in enumerate(softmax(logits)):
        if i < len(labels):
            partner = [i, *(j for j, y in enumerate(labels) if y == labels[i] and j != i)][-1]
        else:
            partner = max((j for j in range(len(z)) if j != i), key=lambda j: cos(z[i], z[j]))
        agreement.append(-log(p @ again[partner]))
    eased = logits[: len(labels)].copy()
    eased[range(len(labels)), labels] += 10 * memory["margin"]
    return {
        "supervised": ce(softmax(eased), labels),
        "pairs": mean(agreement),
        "balance": -entropy(softmax(logits).mean(axis=0)),
    }


def openldn(f, g, x, memory, trial=False):
    views = x["labeled"], x["weak"], x["strong"]
    (labeled, weak, strong), fixed = f(*views), g(*views)
    p = f.p(np.concatenate([labeled, weak]), "open")
    z = np.concatenate([labeled, weak] if trial else fixed[:2])
    gaps = [
        (cos(p[i], p[j]) - meta(memory["meta"]["params"], z[i], z[j])) ** 2
        for i in range(len(z))
        for j in range(len(z))
    ]
    return {
        "supervised": ce(f.p(labeled, "open"), x.labels["labeled"]),
        "pseudo_label": fix(g.p(fixed[1], "open"), f.p(strong, "open"), 0.5),
        "pairs": mean(gaps),
        "balance": -entropy(p.mean(axis=0)),
    }


def opencos(f, g, x, memory):
    terms = fixmatch(f, g, x, memory)
    [z] = f(x["left out"], update=False, bn=f.params["auxiliary"]["backbone"]["bn"])
    soft = soft_ce(memory["soft labels"][x.rows["left out"]], f.p(z))
    return {**terms, "soft_label": 0.5 * mean(x.drawn["left out"] * soft)}


def simclr(f, g, x, memory):
    first, second = map(f.project, f(x["first"], x["second"]))
    return {"contrastive": contrast(first, second, 0.5, lambda i, j: i == j)}


def csi(f, g, x, memory):
    first, second = f(x["first"], x["second"])
    what = [(row, turn) for turn in range(4) for row in x.rows["first"]]
    turns = [turn for _, turn in what]
    projections = f.project(first), f.project(second)
    return {
        "contrastive": contrast(*projections, 0.5, lambda i, j: what[i] == what[j]),
        "rotation": (ce(f.p(first, "turn"), turns) + ce(f.p(second, "turn"), turns)) / 2,
    }
