"""What OSP, ProSub, SCOMatch and BDMatch do outside one usual step. test_losses.py has that."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxossl import augment
from jaxossl.errors import InputError
from jaxossl.methods.bdmatch import BdMatch
from jaxossl.methods.prosub import ProSub, fit_beta
from jaxossl.models import WideResNet
from jaxossl.models.label_specific import LabelSpecific, Unpooled
from jaxossl.scores import otsu
from tests.methods import rival_oracles, toy
from tests.methods.test_rounds import TASK, assert_keeps, assert_scores, last_round, log_odds


def test_osp_selects_five_times_and_banks_its_doubtful_outliers_every_round(monkeypatch):
    monkeypatch.setattr(augment, "weak", augment.plain)
    method, stage, run = last_round("osp", bank_size=9, bank_threshold=0.9)
    run.sample, run.model = TASK.pool, toy.toy_model(stage, seed=1)
    f = toy.numpy_of(run.model)
    z = f.plain(TASK, run.sample)
    match = f.match([(row, f.p(row).argmax()) for row in z], train=False)
    is_low = match < min(0.2, match.min() + 0.2 * (otsu(match) - match.min()))
    entries = z[is_low][rival_oracles.gates(f.p(z[is_low]).max(axis=1) < 0.9) > 0]
    stage.begin(run)
    stage.refresh(run)
    assert_keeps(run, match > otsu(match))
    assert_scores(method, run, log_odds(1 - match))

    run.memory["kept"], run.progress = 0 * run.memory["kept"], 0.19
    stage.refresh(run)
    assert not run.memory["kept"].any()
    for k, bank in enumerate(run.memory["banks"]):
        own = [row / np.linalg.norm(row) for row in entries if f.p(row).argmax() == k]
        assert run.memory["bank counts"][k] == min(9, 2 * len(own))
        assert_allclose(bank, [*own, *own, *np.zeros((9, toy.WIDTH))][:9], atol=1e-3)
    run.progress = 0.2
    stage.refresh(run)
    assert_keeps(run, match > otsu(match))


def test_prosub_scores_by_the_angle_to_the_class_means():
    method, _, run = last_round("prosub")
    means = run.memory["means"] = np.float32(run.rng.normal(size=(3, toy.WIDTH)))
    z = toy.numpy_of(run.model).plain(TASK, run.sample)
    assert_scores(method, run, [1 - rival_oracles.subspace_cosine(row, means) for row in z])


def test_prosubs_rate_is_constant_through_the_warm_up():
    factors = ProSub().schedule(np.array([0, 50_000 / 2**19, 1]))
    assert_allclose(factors, [1, 1, np.cos(7 * np.pi / 16)], rtol=1e-5)


def test_a_beta_fit_recovers_its_parameters_and_is_flat_without_weights():
    s = np.random.default_rng(0).beta(8, 3, 20_000)
    assert_allclose(jax.jit(fit_beta)(s, np.ones(len(s))), [8, 3], rtol=0.05)
    assert_array_equal(jax.jit(fit_beta)(s, np.zeros(len(s))), [1, 1])


@pytest.mark.parametrize("step", [5, 6])
def test_scomatchs_queue_counts_once_it_can_fill_a_batch(step):
    method, stage, run = last_round("scomatch")
    stage.begin(run)
    run.memory["queue"][:step] = 1 + np.arange(step)[:, None, None, None]
    batch = replace(toy.toy_batch(stage, TASK, 0.0), step=step)
    images, counts = jax.jit(lambda memory: method.draw_from_queue(batch, memory))(run.memory)
    assert_array_equal(counts, [step == 6] * 6)
    if step == 6:
        assert_allclose(np.sort(255 * images[:, 0, 0, 0]), 1 + np.arange(6), rtol=1e-5)
    else:
        assert_array_equal(images, batch["labeled"])


def test_scomatch_scores_by_its_extra_output():
    method, _, run = last_round("scomatch")
    f = toy.numpy_of(run.model)
    assert_scores(method, run, log_odds(f.p(f.plain(TASK, run.sample), "open")[:, 3]))


def test_bdmatch_scores_by_its_balanced_branch_and_keeps_the_backbones_features():
    method, _, run = last_round("bdmatch", task=toy.toy_task(3, toy.ToyMaps()))
    f, images = toy.numpy_of(run.model), TASK.take(run.sample) / 255
    [(z, balanced, _)] = rival_oracles.label_specific(f, images, train=False)
    assert_scores(method, run, -balanced.max(axis=1))
    assert_allclose(run.scan(run.sample, exact=True)["features"], z, atol=1e-5)


def test_bdmatch_drops_the_attention_of_whole_images():
    head, key = LabelSpecific(3, drop_path=0.2), jax.random.key(0)
    outputs = {"features": np.tile(np.random.default_rng(0).normal(size=(5, 8)), (2000, 1, 1))}
    specific, _ = jax.jit(head.init_with_output, static_argnums=2)(key, outputs, True)
    kinds, counts = np.unique(np.round(np.asarray(specific), 3), axis=0, return_counts=True)
    assert sorted(counts) == pytest.approx([400, 1600], abs=60)
    assert not np.ptp(kinds[counts.argmin()], axis=0).any()


@pytest.mark.slow
@pytest.mark.parametrize("train", [False, True])
def test_a_wideresnets_tokens_start_as_the_map_that_it_pools(train):
    images = np.random.default_rng(0).random((3, 8, 8, 3), np.float32)
    build = jax.jit(Unpooled(WideResNet(10, 1)).init_with_output, static_argnums=2)
    tokens, _ = build(jax.random.key(0, impl="unsafe_rbg"), images, train)
    assert tokens.shape == (3, 1 + 4, 64)
    assert_allclose(tokens[:, 1:].mean(axis=1), tokens[:, 0], atol=1e-5)


def test_a_backbone_that_does_not_suit_is_refused():
    with pytest.raises(InputError, match="gives 5 for 5 classes"):
        ProSub().stages(toy.toy_task(5))
    with pytest.raises(InputError, match="no pretrained backbone"):
        BdMatch().stages(replace(TASK, pretrained={}))
    with pytest.raises(InputError, match="no layer of Toy returns one"):
        toy.toy_model(BdMatch().stages(TASK)[0])
