"""The baselines' detectors, and what they decide between rounds, against float64 oracles."""

from dataclasses import replace
from functools import partial
from math import log

import jax
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose, assert_array_equal

from jaxossl import augment, catalog
from jaxossl.methods.orca import early_layers
from jaxossl.methods.shared.promotion import promote
from jaxossl.models.backbones import build_backbone
from jaxossl.scores import fixed_views, otsu
from tests.methods import toy

TASK = toy.toy_task(3)


def last_round(name, index=0, task=TASK, **settings):
    """The method, its last stage, and a round in which the first stage has finished."""
    method = catalog.method_class(name)(**settings)
    stages = method.stages(task)
    finished = {stages[0].name: toy.toy_model(stages[0], seed=1)}
    return method, stages[-1], toy.toy_round(stages[-1], task, index, **finished)


def assert_keeps(run, kept, source="kept"):
    assert 0 < sum(kept) < len(kept)
    assert_array_equal(np.flatnonzero(run.memory[source]), run.sample[np.array(kept)])


def assert_scores(method, run, expected):
    scores = run.score(run.sample, method.finish(run).detector)
    assert_allclose(scores, expected, rtol=1e-4, atol=1e-4)


def log_odds(p):
    return [log(value / (1 - value)) for value in p]


def test_openmatch_keeps_what_the_predicted_class_accepts():
    method, stage, run = last_round("openmatch")
    run.model = toy.toy_model(stage, seed=1)
    f = toy.numpy_of(run.model)
    z = f.plain(TASK, run.sample)
    outlier = [row[p.argmax()] for row, p in zip(f.two_way(z)[0], f.p(z), strict=True)]
    stage.refresh(run)
    assert_keeps(run, [value < 0.5 for value in outlier])
    assert_scores(method, run, log_odds(outlier))


def test_t2t_keeps_matches_above_otsus_threshold():
    method, stage, run = last_round("t2t")
    f = toy.numpy_of(run.model)
    match = f.match([(z, f.p(z).argmax()) for z in f.plain(TASK, run.sample)], train=False)
    stage.refresh(run)
    assert_keeps(run, match > otsu(match))
    assert_scores(method, run, log_odds(1 - match))


def test_iomatch_scores_by_its_extra_output():
    method, _, run = last_round("iomatch")
    f = toy.numpy_of(run.model)
    assert_scores(method, run, log_odds(f.p(f.project(f.plain(TASK, run.sample)), "open")[:, 3]))


@pytest.mark.parametrize("novel", [1, 300])
def test_orcas_margin_is_the_pools_uncertainty_up_to_a_half(novel):
    method, stage, run = last_round("orca", novel_classes=novel)
    f = toy.numpy_of(run.model)
    p = toy.softmax(f.cosine_logits(f.plain(TASK, run.sample)))
    uncertainty = 1 - p.max(axis=1).mean()
    assert (uncertainty > 0.5) == (novel == 300)
    stage.refresh(run)
    assert_allclose(run.memory["margin"], min(0.5, uncertainty), rtol=1e-4)
    assert_scores(method, run, log_odds(p[:, 3:].sum(axis=1)))


@pytest.mark.parametrize(
    ("backbone", "last"), [("resnet-18", "layer3_1"), ("wrn-16-2", "block2_1")]
)
def test_orca_freezes_all_but_the_last_group_of_blocks(backbone, last):
    task = replace(TASK, backbone=build_backbone(backbone))
    names = early_layers(task)
    assert (names[0], names[-1]) == ("conv1", last)
    frozen = catalog.method_class("orca")().stages(task)[-1].frozen
    assert frozen(("backbone", last, "conv1", "kernel")) and not frozen(("open", "kernel"))
    assert catalog.method_class("orca-no-pretrain")().stages(task)[-1].frozen is None


@pytest.mark.parametrize("index", [0, 1])
def test_openldn_labels_each_novel_outputs_surest_images(index):
    _, stage, run = last_round("openldn", index, novel_classes=9)
    promote(run, TASK.pool[-1:], np.array([4]))  # an earlier round's choice, which must lapse
    f = toy.numpy_of(run.model if index else run.finished["discovery"])
    p = dict(zip(run.sample, f.p(f.plain(TASK, run.sample), "open"), strict=True))
    expected, crowded = TASK.labels.copy(), False
    for k in range(3, 12):
        rows = sorted((row for row in p if p[row].argmax() == k), key=lambda row: -p[row][k])
        expected[rows[:4]], crowded = k, crowded or len(rows) > 4
    stage.refresh(run)
    assert crowded
    assert_array_equal(run.memory["labels"], expected)
    assert_array_equal(run.memory["labeled"], expected >= 0)


def test_promotion_never_changes_a_true_label():
    _, _, run = last_round("openldn")
    promote(run, TASK.labeled, np.full(toy.LABELED, 5))
    assert_array_equal(run.memory["labels"], TASK.labels)


def test_opencos_splits_labels_and_scores_the_pool_by_prototypes():
    method, stage, run = last_round("opencos", spread=0.5, promoted=0.25)
    f, labels = toy.numpy_of(run.finished["pretraining"]), TASK.labels[TASK.labeled]
    labeled, pool = f.plain(TASK, TASK.labeled), f.plain(TASK, run.sample)
    prototypes = [f.project(labeled[labels == k]).mean(axis=0) for k in range(3)]
    known, cosines = (
        np.array([[toy.cos(row, mean) for mean in prototypes] for row in f.project(z)])
        for z in (labeled, pool)
    )
    kept = cosines.max(axis=1) > known.max(axis=1).mean() - 0.5 * known.max(axis=1).std()
    stage.begin(run)
    assert_keeps(run, kept)
    assert_keeps(run, ~kept, "left out")
    assert_allclose(run.memory["soft labels"][run.sample], toy.softmax(cosines / 0.1), atol=1e-5)
    assert_scores(method, run, -cosines.max(axis=1))

    def predict(weights, z):
        z = (z - labeled.mean(axis=0)) * np.sqrt(0.6 / labeled.var(axis=0).sum())
        return toy.softmax(z @ weights[3:].reshape(-1, 3) + weights[:3])

    def cost(weights):
        fit = -np.log(predict(weights, labeled)[range(len(labels)), labels]).mean()
        return fit + 1e-4 / 2 * weights[3:] @ weights[3:]

    p = predict(scipy.optimize.minimize(cost, np.zeros(3 * toy.WIDTH + 3)).x, pool[kept])
    surest, expected = np.argsort(-p.max(axis=1))[: kept.sum() // 4], TASK.labels.copy()
    expected[run.sample[kept][surest]] = p[surest].argmax(axis=1)
    assert len(surest) > 1
    assert_array_equal(run.memory["labels"], expected)
    assert_allclose(
        [run.memory["labeled"][expected == k].sum() for k in (-1, 0, 1, 2)], [0, 1, 1, 1], 1e-6
    )


def test_opencos_starts_its_auxiliary_batch_norm_as_a_copy():
    _, stage, run = last_round("opencos")
    params = stage.start(run.model.variables, run)["params"]
    np.testing.assert_equal(params["auxiliary"], {"backbone": {"bn": params["backbone"]["bn"]}})


def test_csi_keeps_inliers_above_otsus_threshold():
    method, stage, run = last_round("csi", views=3)
    f = toy.numpy_of(run.finished["contrastive"])
    view = partial(augment.contrastive, area=(0.54, 0.54))
    images = TASK.take(np.arange(toy.SIZE)) / np.float32(255)
    crop = jax.jit(lambda images: fixed_views(view, images, 3, mirror=False))

    expected = np.zeros(len(run.sample))
    for turn in range(4):
        z = [f(views, train=False)[0] for views in np.asarray(crop(np.rot90(images, turn, (1, 2))))]
        g = np.mean([f.project(features) for features in z], axis=0)
        rho = np.mean([f.linear(features, "turn")[:, turn] for features in z], axis=0)
        norms = np.linalg.norm(g, axis=1)
        for n, row in enumerate(run.sample):
            nearest = max(g[row] @ g[m] / norms[m] for m in TASK.labeled)
            usual = norms[TASK.labeled].mean(), abs(rho[TASK.labeled].mean())
            expected[n] += (nearest / usual[0] + rho[row] / usual[1]) / 4
    stage.begin(run)
    assert_keeps(run, expected > otsu(expected))
    assert_scores(method, run, -expected)


def test_uasd_holds_out_a_tenth_also_on_a_protocol():
    hold_out = catalog.method_class("uasd")().hold_out
    assert_array_equal(hold_out(np.array([1, 10, 25]), on_protocol=True), [0, 1, 2])
