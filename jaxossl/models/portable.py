"""A user's own modules and detectors as `jax.export` programs, which load without their source."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt8

from jaxossl import storage
from jaxossl.errors import InputError, cause
from jaxossl.models.network import Model, Network, Outputs, Variables

PLATFORMS = ("cpu", "cuda")


def export_batched(function: Callable[..., Any], *arguments: Any, shared: int = 0) -> bytes:
    """Serialise `function` for any batch size, in full precision.

    Only the shapes of `arguments` count. The first `shared` have no batch axis.
    """

    # The function sees a batch of one, so it may use `len`, which a symbolic size does not allow.
    def one(*values: Any) -> Any:
        batch = jax.tree.map(lambda x: x[None], values[shared:])
        return jax.tree.map(lambda y: y[0], function(*values[:shared], *batch))

    (size,) = jax.export.symbolic_shape("batch")
    shapes = jax.eval_shape(lambda *values: values, *arguments[:shared])
    shapes += jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((size, *x.shape[1:]), x.dtype), arguments[shared:]
    )
    batched = jax.vmap(one, in_axes=(None,) * shared + (0,) * (len(arguments) - shared))
    platforms = sorted({*PLATFORMS, jax.export.default_export_platform()})
    with jax.default_matmul_precision("highest"):
        return bytes(jax.export.export(jax.jit(batched), platforms=platforms)(*shapes).serialize())


@storage.storable
@dataclass(frozen=True, eq=False, repr=False)
class Program:
    """An exported `function(weights, *batches)`, in which images do not affect each other."""

    code: UInt8[np.ndarray, " bytes"]
    jax_version: str

    @classmethod
    def of(cls, function: Callable[..., Any], weights: Sequence[Any], *batches: Any) -> "Program":
        code = export_batched(function, list(weights), *batches, shared=1)
        return cls(np.frombuffer(code, np.uint8), jax.__version__)

    def __call__(self, weights: Sequence[Any], *batches: Any) -> Any:
        return self._call(list(weights), *batches)

    @functools.cached_property
    def _call(self) -> Callable[..., Any]:
        try:
            exported = jax.export.deserialize(bytearray(self.code))
            exported.mlir_module()  # a program that is too new fails here, not in a later call
        except Exception as error:  # flatbuffers and MLIR raise many types
            raise InputError(
                f"The model holds a program that jax {self.jax_version} wrote and jax "
                f"{jax.__version__} cannot read ({error!r:.200}). Install jax>={self.jax_version}, "
                "or restore the run from a copy."
            ) from error
        call = jax.custom_batching.custom_vmap(exported.call)

        @call.def_vmap
        def fold_into_batch(size: int, mapped: Any, weights: Any, *batches: Any) -> Any:
            if any(mapped[0]):
                raise InputError("A stored module of your own cannot be mapped over its weights.")

            def fold(x: Array, is_mapped: bool) -> Array:
                x = x if is_mapped else jnp.broadcast_to(x, (size, *x.shape))
                return x.reshape(size * x.shape[1], *x.shape[2:])

            result = call(weights, *jax.tree.map(fold, batches, tuple(mapped[1:])))
            unfolded = jax.tree.map(lambda y: y.reshape(size, -1, *y.shape[1:]), result)
            return unfolded, jax.tree.map(lambda _: True, result)

        return call


@storage.storable
class PortableModule(nn.Module):
    """A scaling, backbone or head in evaluation mode. Its variables stay where they were.

    It has first derivatives in reverse mode, with respect to its input.
    """

    forward: Program
    backward: Program

    @nn.compact
    def __call__(self, inputs: Any, train: bool = False) -> Array:
        return _run(self.forward, self.backward, jax.tree.leaves(self.variables), _float32(inputs))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _run(forward: Program, backward: Program, weights: Any, inputs: Any) -> Array:
    return forward(weights, inputs)


def _run_and_keep(forward: Program, backward: Program, weights: Any, inputs: Any) -> Any:
    if any(weight.perturbed for weight in weights):
        raise InputError("A stored module of your own has no gradient with respect to its weights.")
    kept = jax.custom_derivatives.custom_vjp_primal_tree_values((weights, inputs))
    return forward(*kept), kept


def _pull_back(forward: Program, backward: Program, kept: Any, cotangent: Any) -> Any:
    if isinstance(cotangent, jax.custom_derivatives.SymbolicZero):
        return None, None
    return None, backward(*kept, cotangent)


_run.defvjp(_run_and_keep, _pull_back, symbolic_zeros=True)


def _float32(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.astype(jnp.float32), tree)


@storage.storable
@flax.struct.dataclass
class PortableDetector:
    """A detector's program and its fitted state."""

    program: Program = flax.struct.field(pytree_node=False)
    state: tuple[Array, ...]

    def __call__(self, model: Model, images: Array, outputs: Outputs) -> Array:
        return self.program(jax.tree.leaves((model, self.state)), images, outputs)


def is_storable(value: Any) -> bool:
    try:
        storage.describe(value, {})
    except storage.NotStorableError:
        return False
    return True


def portable_network(network: Network, variables: Variables, shape: tuple[int, ...]) -> Network:
    """`network` with programs in place of the modules that only their author's code can build."""
    if is_storable(network):
        return network

    def convert(name: str, module: nn.Module, inputs: Any) -> tuple[nn.Module, Any]:
        own = {kind: parts[name] for kind, parts in variables.items() if name in parts}
        weights, structure = jax.tree.flatten(own)

        def forward(weights: Any, inputs: Any) -> Any:
            return module.apply(jax.tree.unflatten(structure, weights), inputs, False)

        def backward(weights: Any, inputs: Any, cotangent: Array) -> Any:
            return jax.vjp(functools.partial(forward, weights), inputs)[1](cotangent)[0]

        output = jax.eval_shape(forward, weights, inputs)
        passed_on = jax.eval_shape(_float32, output)
        if is_storable(module):
            return module, passed_on
        program = Program.of(forward, weights, inputs)
        return PortableModule(program, Program.of(backward, weights, inputs, output)), passed_on

    images, scaling = jax.ShapeDtypeStruct((1, *shape), jnp.float32), network.scaling
    if scaling is not None:
        scaling, images = convert("scaling", scaling, images)
    backbone, features = convert("backbone", network.backbone, images)
    outputs, heads = {"features": features}, {}
    for name, head in network.heads:
        heads[name], outputs[name] = convert(name, head, outputs)
    return Network(backbone, tuple(heads.items()), scaling)


def portable_detector(detector: Any, model: Model, shape: tuple[int, ...]) -> Any:
    """`detector` if it can be stored, else its program. `model` is the original one."""
    if is_storable(detector):
        return detector
    weights, structure = jax.tree.flatten((model, detector))

    def score(weights: Any, images: Array, outputs: Outputs) -> Array:
        model, detector = jax.tree.unflatten(structure, weights)
        return detector(model, images, outputs)

    images = jax.ShapeDtypeStruct((1, *shape), jnp.float32)
    try:
        program = Program.of(score, weights, images, jax.eval_shape(Model.__call__, model, images))
    except Exception as error:  # the user's code may raise anything
        raise InputError(
            f"{type(detector).__name__} cannot be stored ({cause(error)}). Make it plain JAX, "
            "with no Python callbacks, and repeat the command: the training is kept."
        ) from error
    return PortableDetector(program, tuple(map(jnp.asarray, jax.tree.leaves(detector))))


def check_storable(network: Network, shape: tuple[int, ...]) -> None:
    """Refuse, before training, a network that could not be saved after it. Nothing is compiled."""
    if is_storable(network):
        return
    parts = network.scaling, network.backbone, *(head for _, head in network.heads)
    names = ", ".join(type(part).__name__ for part in parts if not is_storable(part))
    try:
        images = jax.ShapeDtypeStruct((2, *shape), jnp.float32)
        outputs, variables = jax.eval_shape(network.init_with_output, jax.random.key(0), images)
        if (found := outputs["features"].shape)[:-1] != (2,):
            raise ValueError(f"the features of 2 images have shape {found}, not (2, width)")
        portable_network(network, variables, shape)
    except Exception as error:  # the user's code may raise anything
        raise InputError(
            f"{names} cannot be used and stored ({cause(error)}). A backbone is called as "
            "`backbone(images, train)` and returns one vector an image. With train=False it must "
            "be plain JAX, with no random numbers and no Python callbacks. "
            "See docs/extending.md."
        ) from error
