"""Compares jaxossl's Muon with Optax's, on one update of a backbone's convolution kernels.

    python benchmarks/muon.py [--backbone wrn-28-2]

It counts the kernels of the update compiled for an H100, and takes its CPU time here, summed over
threads. It needs no GPU, but Python 3.12 and the cuda12 extra.
"""

import argparse
import os
import time
import timeit
from functools import partial
from unittest import mock

os.environ["JAX_PLATFORMS"] = "cpu"  # the CUDA plugin then loads without looking for a card
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"

import jax
import numpy as np
import optax
from absent_gpu import kernels_and_bytes, mesh_of

from jaxossl import runtime
from jaxossl.methods import muon
from jaxossl.models.backbones import build_backbone

LEARNING_RATE = 0.02


def with_optax():
    """The same recipe. Optax does not hold kernels at a fixed norm, so both use ours for that."""
    as_matrix = optax.contrib.MuonDimensionNumbers((0, 1, 2), 3)
    return optax.chain(
        optax.contrib.scale_by_muon(
            ns_steps=muon.NEWTON_SCHULZ_STEPS,
            beta=muon.MOMENTUM,
            weight_dimension_numbers=lambda kernels: [as_matrix] * len(kernels),
        ),
        optax.scale_by_learning_rate(LEARNING_RATE),
        optax.stateless(muon.add_rescaling),
    )


def step(optimizer, kernels, state, gradients):
    updates, state = optimizer.update(gradients, state, kernels)
    return optax.apply_updates(kernels, updates), state


def h100_kernels(optimizer, kernels):
    def unrolled(*arguments):
        with jax.disable_jit():  # Optax's loops would hide their launches from the count
            return step(optimizer, *arguments)

    shapes = jax.eval_shape(lambda: (kernels, optimizer.init(kernels), kernels))
    with mock.patch.object(runtime, "mesh", return_value=mesh_of("NVIDIA H100 80GB HBM3")):
        shapes = jax.tree.map(lambda leaf: leaf.update(sharding=runtime.replicated()), shapes)
        program = jax.jit(unrolled).lower(*shapes).compile()
    return kernels_and_bytes(program.as_text())[0]


def cpu_milliseconds(optimizer, kernels):
    arguments = jax.device_put((kernels, optimizer.init(kernels), kernels))
    compiled = jax.jit(partial(step, optimizer)).lower(*arguments).compile()

    def run():
        jax.block_until_ready(compiled(*arguments))

    return 1e3 * np.median(timeit.repeat(run, timer=time.process_time, repeat=40, number=1))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--backbone", default="wrn-28-2")
    backbone, rng = build_backbone(parser.parse_args().backbone), np.random.default_rng(0)
    variables = jax.eval_shape(backbone.init, jax.random.key(0), np.zeros((1, 32, 32, 3), "f"))
    leaves = jax.tree.leaves(variables["params"])
    kernels = [rng.standard_normal(leaf.shape, np.float32) for leaf in leaves if leaf.ndim == 4]

    optimizers = {"jaxossl": muon.muon_for_kernels(LEARNING_RATE), "optax": with_optax()}
    print(f"{'':10}{'H100 kernels':>14}{'CPU ms':>9}")
    for name, optimizer in optimizers.items():
        launches = h100_kernels(optimizer, kernels)
        print(f"{name:10}{launches:14}{cpu_milliseconds(optimizer, kernels):9.1f}")


if __name__ == "__main__":
    main()
