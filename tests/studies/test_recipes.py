"""The views and the optimiser that each method gets in a comparison."""

import numpy as np
import pytest
from scipy.special import softmax

from jaxossl import augment, catalog
from jaxossl.augment.glyphs import redraw
from jaxossl.runs import pipeline
from jaxossl.runs.config import resolve
from jaxossl.runs.plan import Batches, planned_stages
from tests.helpers import shapes
from tests.methods import toy


def views_of(task, **overrides):
    config = resolve(None, overrides)
    stages = planned_stages(config, config.build_method(), task, Batches("method", 1.0))
    return {view for stage in stages for stream in stage.streams for view in stream.views.values()}


@pytest.mark.parametrize("mirror", [False, True])
def test_the_shared_recipe_gives_every_method_the_same_views(mirror):
    task = toy.toy_task(3, mirror=mirror)
    light, heavy = task.light_and_heavy
    shared = {light, heavy, augment.contrastive if mirror else redraw}
    views = {name: views_of(task, method=name, recipe="shared") for name in catalog.METHODS}
    # CSI's crops are tied to its rotations, and WAD's student mixes the light and the heavy view.
    assert {name for name in views if views[name] - shared} == {"csi", "wad"}
    assert views["fixmatch"] == views["iomatch"] == views["supervised"] == {light, heavy}
    assert views["ccssl"] == shared and views["wad"] & shared == shared - {light, heavy}


def test_the_papers_recipe_takes_the_glyph_views_away():
    task = toy.toy_task(3, mirror=False)
    assert views_of(task, method="paf") >= set(task.light_and_heavy)
    for name in set(catalog.METHODS) - {"sieve"}:
        assert not views_of(task, method=name, recipe="paper") & {*task.light_and_heavy, redraw}


def test_a_setting_that_is_given_wins_over_the_recipe():
    method = resolve(None, {"method": "wad", "recipe": "paper", "muon": True}).build_method()
    assert (method.muon, method.views) == (True, "paper")


@pytest.mark.parametrize(
    ("overrides", "untrained", "pretrained"),
    [
        ({}, "method", "fine-tune"),
        ({"recipe": "shared"}, "muon", "fine-tune"),
        ({"recipe": "shared", "optimizer": "sgd"}, "sgd", "sgd"),
        ({"recipe": "paper"}, "method", "method"),
        ({"recipe": "paper", "method": "supervised"}, "sgd", "sgd"),
    ],
)
def test_the_recipe_chooses_an_optimiser_that_is_left_open(overrides, untrained, pretrained):
    config = resolve(None, overrides)
    assert [config.choose_optimizer(each) for each in (False, True)] == [untrained, pretrained]


@pytest.mark.slow
def test_a_protocol_trains_with_flips_and_predicts_from_one_view(tmp_path):
    x = shapes(y := np.arange(200) % 5)
    np.savez(tmp_path / "data.npz", x_train=x, y_train=y, x_test=x[:20], y_test=y[:20])
    split = {
        "known_classes": 3,
        "labels_per_class": 4,
        "pool_size": 40,
        "protocol.image_size": None,
    }
    run = {"method": "supervised", "backbone": "small-8", "steps": 6, "mirror": True}
    model = pipeline.run(resolve("paf/mnist", split | run), None, data=tmp_path / "data.npz")
    one_view = softmax(model.logits(np.float32(x / 255).reshape(-1, *model.input_shape)), axis=1)
    np.testing.assert_allclose(model.predict_proba(x), one_view, atol=1e-5)
