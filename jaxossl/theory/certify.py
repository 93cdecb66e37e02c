"""A certified Lipschitz constant, carried through the operations that a function really runs.

The function is traced to a jaxpr. What does not depend on the input is computed, and everything
else gets a constant from a rule below. So no architecture is described a second time: a residual
block comes out as L(shortcut) + L(branch) from the rule for a sum. An operation with no rule is
refused if the output depends on it. The bound is for exact arithmetic.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal
from threadpoolctl import threadpool_limits

from jaxossl.errors import InputError
from jaxossl.models.convolution import plain_convolutions
from jaxossl.theory.constants import convolution_lipschitz, window_overlap
from jaxossl.theory.inputs import one_input, output_shape
from jaxossl.theory.jacobians import Function


@dataclass(frozen=True)
class _Varying:
    """An array that depends on the input: exactly `factor` times the array that `source` tags."""

    source_constant: float
    factor: float = 1.0
    source: object = field(default_factory=object)

    @property
    def constant(self) -> float:
        return abs(self.factor) * self.source_constant


@dataclass(frozen=True)
class _Refused:
    """An array with no known constant. If it is the sign of a `_Varying`, `sign_of` tags that."""

    cause: JaxprEqn  # the first operation without a rule on the way to it
    sign_of: object = None


def certified_constant(function: Function, input_shape: Sequence[int]) -> float:
    """An upper bound on ‖f(a) − f(b)‖/‖a − b‖ over all inputs of that shape.

    Args:
        function: From a batch of inputs to one array. Wrap a function of one input in `jax.vmap`.
        input_shape: Of one input, with no batch axis.

    Raises:
        InputError: If the output depends on an operation with no known constant.
    """
    batch = jnp.zeros((1, *one_input(input_shape)))
    with plain_convolutions(), jax.disable_jit():  # jit would reuse a trace in other forms
        output_shape(function, batch)
        program = jax.make_jaxpr(lambda x: function(x))(batch)
    if not all(np.isfinite(weights).all() for weights in program.consts):
        raise InputError(
            "Cannot certify this network: it holds NaN or infinite weights. Retrain it."
        )
    with threadpool_limits(1):  # on a busy machine, BLAS's threads make small SVDs far slower
        (result,) = _propagate(program, [_Varying(1.0)])
    if isinstance(result, _Refused):
        raise InputError(f"Cannot certify this network: {_reason(result.cause)}")
    return result.constant if isinstance(result, _Varying) else 0.0


def _reason(equation: JaxprEqn) -> str:
    """Why the operation has no constant, and what the user can do."""
    name = equation.primitive.name
    if name in ("call_exported", "custom_vmap_call"):
        return (
            "it holds a module of your own that was stored as a compiled program, whose "
            "operations cannot be read. Pass the module itself, as `network.bind(variables)`."
        )
    layer = str(equation.source_info.name_stack)  # Flax puts each module's name there
    where = f"its output depends on a {name!r} operation" + (f" in {layer}" if layer else "")
    if name == "convert_element_type":
        dtype = equation.params["new_dtype"]
        return f"{where}, which rounds to {dtype}. Run the network in float32."
    return (
        f"{where}, with no known Lipschitz constant. Attention, LayerNorm, GroupNorm, GELU, SiLU, "
        "ELU, softplus, softmax and contrast normalisation all hold such operations. Use "
        "empirical_lipschitz for a lower bound, or a network of convolutions, dense layers, "
        "BatchNorm in evaluation mode, ReLU, pooling and sums."
    )


def _propagate(program: Any, arguments: Sequence[Any]) -> list[Any]:
    # `jax.checkpoint` holds a bare jaxpr, and the other calls hold one with its constants.
    jaxpr, constants = getattr(program, "jaxpr", program), getattr(program, "consts", ())
    values = dict(zip(jaxpr.constvars + jaxpr.invars, [*constants, *arguments], strict=True))

    def read(variables: Sequence[Any]) -> list[Any]:
        return [v.val if isinstance(v, Literal) else values[v] for v in variables]

    for equation in jaxpr.eqns:
        values.update(zip(equation.outvars, _apply(equation, read(equation.invars)), strict=True))
    return read(jaxpr.outvars)


def _apply(equation: JaxprEqn, inputs: list[Any]) -> list[Any]:
    name = equation.primitive.name
    if name in _CALLS:
        return _propagate(equation.params[_CALLS[name]], inputs)
    if not any(isinstance(value, _Varying | _Refused) for value in inputs):
        result = equation.primitive.bind(*inputs, **equation.params)
        return result if equation.primitive.multiple_results else [result]

    result = _two_slopes(*inputs) if name == "select_n" else None
    refused = [value for value in inputs if isinstance(value, _Refused)]
    if result is None and refused:
        result = _Refused(refused[0].cause)
    if result is None and name in _RULES:
        result = _RULES[name](equation, *inputs)
    if isinstance(result, _Varying) and len(equation.outvars) > 1:
        # The parts of a split are different arrays, so they must not share a source.
        return [_Varying(result.constant) for _ in equation.outvars]
    return [result or _Refused(equation)] * len(equation.outvars)


def _constants(equation: JaxprEqn, inputs: Sequence[Any]) -> list[float]:
    """Each input's constant once it is broadcast to the output: n copies multiply it by √n."""
    size = _size(equation.outvars[0])
    return [
        value.constant * math.sqrt(size / _size(variable)) if isinstance(value, _Varying) else 0.0
        for variable, value in zip(equation.invars, inputs, strict=True)
    ]


def _size(variable: Any) -> int:
    return math.prod(variable.aval.shape)


def _fixed(*values: Any) -> bool:
    return not any(isinstance(value, _Varying) for value in values)


def _unchanged(equation: JaxprEqn, x: Any, *rest: Any) -> _Varying | None:
    return _Varying(x.constant) if _fixed(*rest) else None


def _sigmoid(equation: JaxprEqn, x: _Varying) -> _Varying:
    return _Varying(x.constant / 4)


def _gather(equation: JaxprEqn, x: Any, indices: Any) -> _Varying | None:
    """Indexing by fixed indices. An entry that is taken n times multiplies the constant by √n."""
    if not _fixed(indices):
        return None
    ones = jnp.ones(equation.invars[0].aval.shape)  # type: ignore[attr-defined]
    copies = jax.grad(lambda y: equation.primitive.bind(y, indices, **equation.params).sum())(ones)
    return _Varying(x.constant * math.sqrt(copies.max()))


def _convert(equation: JaxprEqn, x: _Varying) -> _Varying | None:
    return x if equation.params["new_dtype"] in (np.float32, np.float64) else None


def _sum(equation: JaxprEqn, *inputs: Any) -> _Varying:
    return _Varying(sum(_constants(equation, inputs)))


def _concatenate(equation: JaxprEqn, *inputs: Any) -> _Varying:
    return _Varying(math.hypot(*(x.constant for x in inputs if isinstance(x, _Varying))))


def _extreme(equation: JaxprEqn, a: Any, b: Any) -> _Varying:
    constants = _constants(equation, (a, b))
    same_source = isinstance(a, _Varying) and isinstance(b, _Varying) and a.source is b.source
    return _Varying(max(constants) if same_source else math.hypot(*constants))


def _multiply(equation: JaxprEqn, a: Any, b: Any) -> _Varying | None:
    if not (_fixed(a) or _fixed(b)):
        return None
    x, scale = (a, b) if _fixed(b) else (b, a)
    if np.ndim(scale) == 0:
        return _Varying(x.source_constant, x.factor * float(scale), x.source)
    return _Varying(sum(_constants(equation, (a, b))) * float(np.abs(scale).max()))


def _divide(equation: JaxprEqn, x: Any, divisor: Any) -> _Varying | None:
    return _multiply(equation, x, 1 / np.asarray(divisor, np.float64)) if _fixed(divisor) else None


def _compare(equation: JaxprEqn, x: Any, threshold: Any) -> _Refused | None:
    is_sign = _fixed(threshold) and not np.any(threshold)
    return _Refused(equation, x.source) if is_sign else None


def _two_slopes(condition: Any, *branches: Any) -> _Varying | None:
    """Leaky ReLU: a choice, by the sign of x, among multiples of x. They all meet at 0."""
    source = condition.sign_of if isinstance(condition, _Refused) else None
    if all(isinstance(branch, _Varying) and branch.source is source for branch in branches):
        return _Varying(max(branch.constant for branch in branches))
    return None


def _dense(equation: JaxprEqn, a: Any, b: Any) -> _Varying | None:
    contracted, batched = equation.params["dimension_numbers"]
    if any(batched) or not (_fixed(a) or _fixed(b)):
        return None
    x, weights, axes = (a, b, contracted[1]) if _fixed(b) else (b, a, contracted[0])
    weights = np.moveaxis(np.asarray(weights, np.float64), axes, range(len(axes)))
    matrix = weights.reshape(math.prod(weights.shape[: len(axes)]), -1)
    return _Varying(x.constant * float(np.linalg.norm(matrix, 2)))


def _convolution(equation: JaxprEqn, x: Any, kernel: Any) -> _Varying | None:
    params = equation.params
    image_axes, (outputs, inputs, *window), _ = params["dimension_numbers"]
    if not _fixed(kernel) or params["batch_group_count"] > 1 or len(window) not in (1, 2):
        return None
    # A transposed convolution puts zeros between the pixels, which changes only the image's size.
    sides = np.take(equation.invars[0].aval.shape, image_axes[2:])  # type: ignore[attr-defined]
    size, strides = list((sides - 1) * params["lhs_dilation"] + 1), params["window_strides"]
    kernel = np.transpose(np.asarray(kernel), (*window, inputs, outputs))
    kernel = _dilated(kernel, params["rhs_dilation"])
    if len(window) == 1:  # a sequence is an image of height 1
        kernel, size, strides = kernel[None], [1, *size], (1, *strides)
    groups = np.split(kernel, params["feature_group_count"], axis=-1)
    return _Varying(x.constant * max(convolution_lipschitz(g, size, strides) for g in groups))


def _dilated(kernel: np.ndarray, dilation: Sequence[int]) -> np.ndarray:
    """The plain kernel that does what this one does at that dilation."""
    window = (np.array(kernel.shape[:-2]) - 1) * dilation + 1
    plain = np.zeros((*window, *kernel.shape[-2:]), kernel.dtype)
    plain[tuple(slice(None, None, step) for step in dilation)] = kernel
    return plain


def _reduce_sum(equation: JaxprEqn, x: _Varying) -> _Varying:
    return _Varying(x.constant * math.sqrt(_size(equation.invars[0]) / _size(equation.outvars[0])))


def _pool(equation: JaxprEqn, x: _Varying) -> _Varying | None:
    params = equation.params
    if {*params["base_dilation"], *params["window_dilation"]} != {1}:
        return None
    window = params["window_dimensions"]
    terms = math.prod(window) if equation.primitive.name == "reduce_window_sum" else 1
    return _Varying(
        x.constant * math.sqrt(terms) * window_overlap(window, params["window_strides"])
    )


_CALLS = {
    **dict.fromkeys(("jit", "checkpoint", "remat2"), "jaxpr"),
    **dict.fromkeys(("custom_jvp_call", "custom_vjp_call"), "call_jaxpr"),
}
_MOVES = ("reshape", "squeeze", "transpose", "rev", "slice", "pad", "copy", "stop_gradient")
_RULES: dict[str, Callable[..., _Varying | _Refused | None]] = {
    **dict.fromkeys((*_MOVES, "neg", "abs", "tanh", "reduce_max", "reduce_min"), _unchanged),
    **dict.fromkeys(("dynamic_slice", "split"), _unchanged),
    **dict.fromkeys(("add", "sub", "broadcast_in_dim"), _sum),
    **dict.fromkeys(("max", "min"), _extreme),
    **dict.fromkeys(("ge", "gt", "le", "lt"), _compare),
    **dict.fromkeys(("reduce_window_max", "reduce_window_sum"), _pool),
    "convert_element_type": _convert,
    **dict.fromkeys(("concatenate", "stack"), _concatenate),
    "gather": _gather,
    "logistic": _sigmoid,
    "mul": _multiply,
    "div": _divide,
    "dot_general": _dense,
    "conv_general_dilated": _convolution,
    "reduce_sum": _reduce_sum,
}
