import csv
import dataclasses
import shutil

import jax
import numpy as np
import pytest

import jaxossl
from jaxossl.errors import InputError
from jaxossl.methods.paf.detector import Instability
from jaxossl.models.portable import Program
from tests import helpers
from tests.exchange import made, own_code


@pytest.fixture(scope="module", params=["dropout, own head and detector", "BatchNorm, PAF's score"])
def pair(request, tmp_path_factory):
    if request.param.startswith("dropout"):
        detector = own_code.Distance(np.linspace(0, 1, 12), 0.5)
        model = made.predictor(own_code.Dropped(), detector=detector, head=own_code.Cosine(3))
    else:
        detector = Instability("instability", "features", "jitter", 2, True)
        model = made.predictor(own_code.Normed(), detector=detector, mirror=True)
    return model, jaxossl.load(made.run_folder(tmp_path_factory.mktemp("own") / "run", model))


def test_the_loaded_model_predicts_the_same(pair):
    original, loaded = (model.predict(made.pixels(5)) for model in pair)
    assert loaded["label"].tolist() == original["label"].tolist()
    for column in ("confidence", "unknown_score"):
        np.testing.assert_allclose(loaded[column], original[column], rtol=1e-4, atol=1e-5)


def test_the_loaded_model_has_the_same_per_sample_jacobians(pair):
    images = made.pixels(4) / np.float32(255)
    original, loaded = (jax.jit(jax.vmap(jax.jacrev(model.logits)))(images) for model in pair)
    assert abs(original).max() > 1e-3
    np.testing.assert_allclose(loaded, original, atol=1e-5)


def test_a_gradient_of_stored_weights_is_refused_rather_than_zero(pair):
    images = made.pixels(1) / np.float32(255)
    with pytest.raises(InputError, match="with respect to its weights"):
        jax.eval_shape(jax.grad(lambda model: model(images)["logits"].sum()), pair[1].model)


def test_an_unreadable_program_names_the_jax_that_wrote_it():
    program = Program.of(lambda weights, x: 2 * x, [], np.ones((1, 3), np.float32))
    damaged = dataclasses.replace(program, code=program.code[:40], jax_version="9.9")
    with pytest.raises(InputError, match=r"jax>=9\.9"):
        damaged([], np.ones((1, 3), np.float32))


@pytest.mark.parametrize(
    ("name", "cause"),
    [("CallsBack", "callback"), ("Unpooled", r"\(2, 8, 8, 4\)"), ("AlwaysDrops", "dropout")],
)
def test_a_backbone_that_cannot_be_stored_is_refused_before_training(name, cause, tmp_path):
    backbone = f"{own_code.__file__}:{name}"
    with pytest.raises(InputError, match=f"{name} cannot .*{cause}.*A backbone"):
        jaxossl.fit(**helpers.open_set(), method="supervised", backbone=backbone, out=tmp_path)
    assert not list(tmp_path.glob("[!.]*"))


@pytest.mark.slow
def test_a_trained_run_works_after_the_users_file_is_gone(tmp_path):
    file, run, data = tmp_path / "mine.py", tmp_path / "run", helpers.open_set()
    shutil.copy(own_code.__file__, file)
    own = {"method": f"{file}:Mine", "backbone": f"{file}:Dropped"}
    model = jaxossl.fit(**data, **own, steps=20, out=run)
    file.unlink()
    images = data["unlabeled"][:6]
    np.savez(tmp_path / "images", images=images)

    def table(command):
        env = {"JAX_NUM_CPU_DEVICES": "2"}
        done = helpers.run_cli(command, run, tmp_path / "images.npz", env=env)
        assert done.returncode == 0, done.stderr
        return list(csv.DictReader(done.stdout.splitlines()))

    scores = [float(row["unknown_score"]) for row in table("predict")]
    np.testing.assert_allclose(scores, model.predict(images)["unknown_score"], rtol=1e-4)
    jacobians = jax.jit(jax.vmap(jax.jacrev(model.logits)))(images / np.float32(255))
    norms = np.linalg.norm(np.reshape(jacobians, (6, 3, -1)), ord=2, axis=(1, 2))
    found = [float(row["jacobian_norm"]) for row in table("analyze")]
    np.testing.assert_allclose(found, norms, rtol=1e-3)
