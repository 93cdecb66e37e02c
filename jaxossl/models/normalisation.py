"""BatchNorm and the activation after it.

Training splits it into the batch's sums, an affine map made from them, and one pass that applies
the map. Their gradients are written out, so that XLA reads the maps as few times as it can.
"""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxossl import runtime
from jaxossl.models.shapes import Maps

Sums = Float[Array, "2 channels"]  # Σx and Σx²
Affine = Float[Array, "2 channels"]  # scale and shift
MOMENTUM = 0.9  # 1 minus PyTorch's


def batch_norm(
    x: Array,
    train: bool,
    name: str,
    momentum: float = MOMENTUM,
    epsilon: float = 1e-5,
    slope: float = 1,
) -> Array:
    """BatchNorm with statistics in at least float32, then a leaky ReLU: `slope` 0 is a ReLU."""
    if train and x.ndim == 4 and runtime.on_one_device():
        affine = BatchAffine(momentum, epsilon, name=name)(_sums(x), x.size // x.shape[3])
        return _activate(x, affine, slope)
    y = nn.BatchNorm(not train, momentum=momentum, epsilon=epsilon, dtype=x.dtype, name=name)(x)
    return y if slope == 1 else nn.leaky_relu(y, slope) if slope else nn.relu(y)


class BatchAffine(nn.Module):
    """The map that Flax's BatchNorm applies in training, with the same variables."""

    momentum: float
    epsilon: float

    @nn.compact
    def __call__(self, sums: Sums, count: int) -> Affine:
        mean, square = sums / count
        variance = jnp.maximum(0, square - mean**2)
        for name, start, value in (("mean", jnp.zeros, mean), ("var", jnp.ones, variance)):
            running = self.variable("batch_stats", name, start, mean.shape, jnp.float32)
            if not self.is_initializing():
                running.value = self.momentum * running.value + (1 - self.momentum) * value
        scale = self.param("scale", nn.initializers.ones, mean.shape, jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, mean.shape, jnp.float32)
        scale *= jax.lax.rsqrt(variance + self.epsilon)
        return jnp.stack([scale, bias - mean * scale])


@jax.custom_vjp
def _sums(x: Maps) -> Sums:
    if runtime.on_cpu():
        return jnp.stack([_total(x, axes=5), _total(x, x, axes=2)])
    return _totals_in_one_pass(rows := _pixel_rows(x), rows * rows)


_sums.defvjp(lambda x: (_sums(x), x), lambda x, g: ((g[0] + 2 * g[1] * x).astype(x.dtype),))


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _activate(x: Maps, affine: Affine, slope: float) -> Maps:
    y = x * affine[0] + affine[1]
    return (y if slope == 1 else jnp.maximum(y, slope * y if slope else 0)).astype(x.dtype)


def _remember(x: Maps, affine: Affine, slope: float) -> tuple[Maps, tuple[Maps, Affine, Maps]]:
    y = _activate(x, affine, slope)
    return y, (x, affine, y)


def _pull_back(slope: float, saved: tuple[Maps, Affine, Maps], g: Maps) -> tuple[Maps, Affine]:
    x, affine, y = saved
    if runtime.on_cpu():
        if slope != 1:
            g = jnp.where(y > 0, g, slope * g if slope else 0)
        to_affine = jnp.stack([_total(g, x, axes=3), _total(g, axes=5)])
    else:
        # A GPU waits for memory, and both passes read x anyway, so each works out the activation's
        # slope anew. XLA would store it if they shared one shape, or if it came from a comparison.
        def gated(g: Array, x: Array) -> Array:
            return g * jnp.maximum(jnp.sign(x * affine[0] + affine[1]), slope)

        x_rows = _pixel_rows(x)
        g_rows, g = gated(_pixel_rows(g), x_rows), gated(g, x)
        to_affine = _totals_in_one_pass(g_rows * x_rows, g_rows)
    return (g * affine[0]).astype(x.dtype), to_affine.astype(affine.dtype)


_activate.defvjp(_remember, _pull_back)


def _exact(x: Array) -> Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def _total(*factors: Maps, axes: int) -> Array:
    """Σ of a product, by channel, on a CPU.

    XLA casts on the fly only where no other sum or pass shares the cast. So each caller views the
    maps with its own number of `axes`.
    """
    shape = (-1, *factors[0].shape[1 - axes :])
    product = functools.reduce(jnp.multiply, (_exact(x.reshape(shape)) for x in factors))
    return product.sum(tuple(range(axes - 1)))


def _pixel_rows(maps: Maps) -> Float[Array, "pixels channels"]:
    return _exact(maps.reshape(-1, maps.shape[3]))


@jax.custom_jvp
def _totals_in_one_pass(first: Array, second: Array) -> Float[Array, "2 channels"]:
    """Σ of each over its rows. As one reduction, they share their GPU kernels."""
    zero = jnp.zeros((), first.dtype)
    totals = jax.lax.reduce(
        (first, second), (zero, zero), lambda a, b: (a[0] + b[0], a[1] + b[1]), (0,)
    )
    return jnp.stack(totals)


# JAX would differentiate a general reduction as a long tree of slices.
_totals_in_one_pass.defjvp(
    lambda rows, tangents: (_totals_in_one_pass(*rows), jnp.stack(tangents).sum(axis=1))
)
