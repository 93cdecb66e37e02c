"""A small smooth network, and NumPy references that share no code with the library."""

import jax.numpy as jnp
import numpy as np
import scipy.special

SHAPE = (3, 2, 1)


def random_weights(rng, classes=4, scale=1.0):
    return rng.normal(size=(6, 5)), scale * rng.normal(size=(5, classes))


def network(weights, xp=jnp):
    """The logits and the features, as functions of (..., 3, 2, 1) images."""

    def features(x):
        return xp.tanh(x.reshape(*x.shape[:-3], -1) @ weights[0])

    return (lambda x: features(x) @ weights[1]), features


def finite_differences(function, x, step=1e-6):
    """The Jacobian at one sample, with the input flattened on the last axis."""
    nudges = step * np.eye(x.size).reshape(-1, *x.shape)
    slopes = [(np.asarray(function(x + d)) - function(x - d)) / (2 * step) for d in nudges]
    return np.stack(slopes, axis=-1)


def confidence(logits):
    return scipy.special.softmax(logits).max()


def margin(logits):
    return np.diff(np.sort(logits))[-1]


def widest_pair(rows):
    return max(np.linalg.norm(a - b) for a in rows for b in rows)


def sigmoid_logits(x):
    """Logits (x, 0): β is 1 and the confidence is sigmoid x."""
    return jnp.concatenate([x, jnp.zeros_like(x)], axis=-1)


def assert_holds(bound):
    value, limit, valid = map(np.asarray, bound)
    assert np.all(value[valid] <= limit[valid] * (1 + 1e-7) + 1e-15)
