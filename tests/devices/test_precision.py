"""What is stored in a model, or compared with its predictions, is computed as they are.

A CPU multiplies float32 in full whatever it is asked, so these tests read what the programs ask.
"""

import re
from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxossl import runtime, theory
from jaxossl.data import open_source
from jaxossl.exchange.calibration import with_anchors
from jaxossl.frozen import embed_source
from jaxossl.models.heads import Mlp
from jaxossl.models.network import Model
from jaxossl.models.pretrained import load_pretrained
from jaxossl.models.small import TwoLayerCnn
from jaxossl.scores.detectors import Softmax
from tests.exchange import made
from tests.methods.test_rounds import last_round
from tests.pretrained.tiny import write_dinov2

PIXELS = np.random.default_rng(0).integers(256, size=(4, 8, 8, 3), dtype=np.uint8)
FULL = {("HIGHEST", "f32")}


@pytest.fixture
def products(tmp_path, monkeypatch):
    """Gives the precision and dtype of the matrix products and convolutions that a call runs."""
    training_dtype = runtime.training_dtype

    def as_on_a_gpu():
        with monkeypatch.context() as patch:
            patch.setattr(runtime, "on_cpu", lambda: False)
            return training_dtype()

    def products(function, *arguments, **keywords):
        jax.clear_caches()
        jax.config.update("jax_dump_ir_to", str(tmp_path / "programs"))
        try:
            function(*arguments, **keywords)
        finally:
            jax.config.update("jax_dump_ir_to", "")
            jax.clear_caches()
        text = "".join(path.read_text() for path in (tmp_path / "programs").glob("*.mlir"))
        found = re.findall(r"stablehlo\.(?:dot_general|convolution)(.*[x<](b?f\d+)>)", text)
        return {("HIGHEST" if "HIGHEST" in line else "DEFAULT", dtype) for line, dtype in found}

    monkeypatch.setattr(runtime, "training_dtype", as_on_a_gpu)
    return products


def test_a_scan_has_trainings_arithmetic_unless_it_is_exact(products):
    _, _, run = last_round("fixmatch")
    assert products(run.scan, run.sample, exact=True) == FULL
    assert ("DEFAULT", "f32") in products(run.scan, run.sample)


def test_a_rounds_scores_are_exact(products):
    _, _, run = last_round("fixmatch")
    assert products(run.score, run.sample, Softmax()) == FULL


@pytest.mark.parametrize("name", ["opencos", "csi"])
def test_the_references_that_a_detector_keeps_are_exact(products, name):
    _, stage, run = last_round(name)
    assert products(stage.begin, run) == FULL


def test_wads_anchors_are_exact(products):
    method, stage, run = last_round("wad")
    stage.begin(run)
    assert products(method.finish, run) == FULL


def test_an_imported_teachers_anchors_are_exact(products):
    teacher = made.predictor(TwoLayerCnn())
    network = teacher.model.network.clone(heads=(("projection", Mlp(4, 4)),))
    teacher = replace(teacher, model=Model(network, made.random_variables(network, (8, 8, 3))))
    labeled = open_source((PIXELS, [0, 1, 0, 1]), labeled=True)
    assert products(with_anchors, teacher, labeled) == FULL


def test_embeddings_are_exact(products, tmp_path, monkeypatch):
    monkeypatch.setenv("JAXOSSL_CACHE", str(tmp_path / "cache"))
    write_dinov2(tmp_path / "model")
    pretrained = load_pretrained(tmp_path / "model", 12)
    assert products(embed_source, open_source(PIXELS, labeled=False), pretrained) == FULL


@pytest.mark.slow
def test_predictions_and_their_analysis_are_exact(products):
    model = made.predictor(TwoLayerCnn())

    def use():
        model.predict(PIXELS)
        weights = theory.head_weights(model)
        theory.sample_table(model.logits, model.features, PIXELS, head_weights=weights)
        theory.lipschitz_bound(model, PIXELS)
        theory.beta_emp(model)

    assert products(use) == FULL
