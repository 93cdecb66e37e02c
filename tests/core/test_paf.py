from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

from jaxossl.methods import Batch, Task
from jaxossl.methods.paf import Paf
from jaxossl.models.small import SmallNet

SIZE, CLASSES = 5, 3
TASK = Task(take=None, labels=np.r_[0, 1, 2, np.full(200, -1)], classes=3, backbone=SmallNet())


def heads(images):
    """A stand-in network whose outputs are pixels, so they follow an image's turns."""
    flat = images.reshape(len(images), -1)
    return {"logits": 4 * flat[:, :CLASSES], "turn": flat[:, 3:7], "projection": flat[:, 7:]}


@pytest.mark.parametrize("consistency_on", ["labeled", "kept"])
def test_the_loss_is_the_papers(consistency_on):
    rng = np.random.default_rng(0)
    names = ["first", "second", "upright", "weak", "strong"]
    names += ["weak again"] * (consistency_on == "kept")
    images = {name: rng.normal(size=(SIZE, 4, 4, 1)) for name in names}
    labels, rows, stability = (
        rng.integers(CLASSES, size=SIZE),
        rng.permutation(SIZE),
        rng.random(SIZE),
    )
    batch = Batch(images, {"weak": rows}, {"first": labels}, {"weak": np.ones(SIZE)}, None, 0, 0.0)
    terms, _ = Paf(consistency_on=consistency_on).loss(
        lambda *views: [heads(jnp.asarray(view)) for view in views], batch, {"stability": stability}
    )

    out = {name: heads(x) for name, x in images.items()}
    one, other = ("first", "second") if consistency_on == "labeled" else ("weak", "weak again")
    expected = dict.fromkeys(["supervised", "consistency", "rotation", "pseudo_label"], 0.0)
    for i in range(SIZE):
        expected["supervised"] -= np.log(softmax(out["first"]["logits"][i])[labels[i]])
        expected["consistency"] += np.mean(
            (out[one]["projection"][i] - out[other]["projection"][i]) ** 2
        )
        for turn in range(4):
            turned = heads(np.rot90(images["upright"][i], turn)[None])["turn"][0]
            expected["rotation"] -= np.log(softmax(turned)[turn]) / 4
        weak, strong = out["weak"]["logits"][i], softmax(out["strong"]["logits"][i])
        if softmax(weak).max() >= 0.8:
            target = softmax(weak / 0.4)
            expected["pseudo_label"] += (
                stability[rows[i]] * (target * np.log(target / strong)).sum()
            )
    assert expected["pseudo_label"] > 0
    assert terms == pytest.approx(
        {name: value / SIZE for name, value in expected.items()}, rel=1e-4
    )


def refiltered(**settings):
    r = np.r_[np.linspace(1e-4, 2e-4, 140), np.linspace(0.5, 1.0, 60)]
    run = SimpleNamespace(
        task=TASK, sample=TASK.pool, score=lambda *_: np.log(r), memory={}, log={}
    )
    Paf(**settings).refilter(run)
    return r, run.memory["kept"][3:], run.memory["stability"][3:]


@pytest.mark.parametrize("scale", ["linear", "log"])
def test_the_filter_keeps_the_stable_images_and_weighs_by_stability(scale):
    r, kept, stability = refiltered(otsu_scale=scale, gamma=1.1)
    np.testing.assert_array_equal(kept, r < 0.1)
    np.testing.assert_allclose(stability, (1 - r) / (1 - 1e-4), atol=1e-6)


def test_the_ablations():
    assert refiltered(filter=False)[1].all()
    assert not refiltered(gamma=0.01)[1].any()
    assert Paf(shared_head=True).stages(TASK)[0].heads["turn"].source == "projection"
    assert [stage.images_per_step for stage in Paf().stages(TASK)] == [384, 640]
