"""Our batched Muon against Optax's, which takes one kernel at a time."""

import jax
import numpy as np
import optax

from jaxossl.methods.muon import muon_for_kernels

SHAPES = [(3, 3, 3, 16), (1, 1, 4, 24), (3, 3, 8, 8), (3, 3, 8, 8)]


def test_it_takes_optaxs_steps_from_kernels_of_fixed_norm():
    rng = np.random.default_rng(0)

    def draw():
        return [rng.standard_normal(shape, np.float32) for shape in SHAPES]

    kernels, ours = draw(), muon_for_kernels(0.1)
    as_matrices = [optax.contrib.MuonDimensionNumbers((0, 1, 2), 3)] * len(SHAPES)
    theirs = optax.contrib.scale_by_muon(ns_steps=4, beta=0.9, weight_dimension_numbers=as_matrices)
    our_update, their_update = jax.jit(ours.update), jax.jit(theirs.update)
    # Only Optax corrects the momentum's bias. At a late step, that correction has faded.
    our_state, their_state = ours.init(kernels), theirs.init(kernels)._replace(count=np.int32(999))

    for _ in range(3):
        gradients = draw()
        updates, our_state = our_update(gradients, our_state, kernels)
        directions, their_state = their_update(gradients, their_state)
        for kernel, update, direction in zip(kernels, updates, directions, strict=True):
            rescaled = kernel * np.sqrt(kernel.shape[-1]) / np.linalg.norm(kernel)
            np.testing.assert_allclose(kernel + update, rescaled - 0.1 * direction, atol=1e-5)
        kernels = optax.apply_updates(kernels, updates)
