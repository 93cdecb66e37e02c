import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from jaxossl import augment, scores
from jaxossl.methods.sieve.two_modes import two_modes

RNG = np.random.default_rng(0)
WEIGHTS = RNG.normal(size=(8 * 8 * 3, 5)).astype(np.float32)
IMAGES = RNG.random((6, 8, 8, 3), np.float32)
VIEWS = RNG.random((4, 6, 8, 8, 3), np.float32)


def linear(images):
    return images.reshape(*images.shape[:-3], -1) @ WEIGHTS


@pytest.mark.parametrize("scale", [1, 40])  # 40 rounds the top probability to 1 in float32
def test_confidence_scores_match_their_definitions(scale):
    logits = scale * np.random.default_rng(1).normal(size=(50, 6))
    ordered, p = np.sort(logits), np.sort(scipy.special.softmax(logits, axis=1))
    expected = {
        scores.margin: ordered[:, -1] - ordered[:, -2],
        scores.max_softmax: p[:, -1],
        scores.max_softmax_score: np.log(p[:, :-1].sum(1) / p[:, -1]),
        scores.energy: -scipy.special.logsumexp(logits, axis=1),
    }
    for score, values in expected.items():
        np.testing.assert_allclose(score(jnp.asarray(logits)), values, rtol=1e-4, atol=1e-4)
    assert (scores.top_probability, scores.doubt) == (scores.max_softmax, scores.max_softmax_score)


def test_perturbation_scores_match_loops():
    instability, variance, margin = [], [], []
    for index, image in enumerate(IMAGES):
        own, others = linear(image), [linear(view[index]) for view in VIEWS]
        instability.append(sum(((own - other) ** 2).sum() for other in others) / (4 * 5))
        variance.append(np.var([scipy.special.softmax(f).max() for f in [own, *others]]))
        margin.append(np.mean([np.diff(np.sort(f))[-1] for f in others]))
    np.testing.assert_allclose(scores.instability(linear, IMAGES, VIEWS), instability, rtol=1e-4)
    np.testing.assert_allclose(
        scores.confidence_variance(linear, IMAGES, VIEWS), variance, atol=1e-5
    )
    np.testing.assert_allclose(scores.mean_margin(linear, VIEWS), margin, rtol=1e-4)


def test_fixed_views_differ_from_each_other_but_not_by_batch():
    views = jax.jit(lambda x: scores.fixed_views(augment.affine, x, 3, mirror=False))
    together, reversed_ = views(IMAGES), views(IMAGES[::-1])
    np.testing.assert_allclose(together, reversed_[:, ::-1], atol=1e-6)
    assert np.abs(together[0] - together[1]).max() > 0.1


@given(st.integers(0, 2**32 - 1), st.integers(2, 300))
def test_otsu_takes_the_cut_of_greatest_between_group_variance(seed, count):
    values = np.random.default_rng(seed).gamma(2, size=count)
    counts, edges = np.histogram(values, 256)
    centres = (edges[1:] + edges[:-1]) / 2
    binned = centres.repeat(counts)

    def spread(cut):
        low, high = binned[binned <= cut], binned[binned > cut]
        return len(low) * len(high) * (low.mean() - high.mean()) ** 2

    assert spread(scores.otsu(values)) == pytest.approx(max(map(spread, centres[:-1])))


def test_otsu_of_equal_scores_is_that_score():
    assert scores.otsu([0.5] * 7) == 0.5


def test_one_mode_is_not_split():
    rng = np.random.default_rng(0)
    assert two_modes(rng.normal(size=5000)) is None
    assert two_modes(-rng.exponential(size=5000)) is None
    assert two_modes(rng.lognormal(size=5000)) is None
    assert two_modes(np.zeros(100)) is None
