"""How far the confidence can move: section B of PAF's supplement.

s is the top probability, m the margin, K the number of classes, and β a Lipschitz constant of
every difference of two logits. The paper folds a factor e^ε, for the margin lost on the way, into
β. Since ε depends on the sample, that is wrong; `printed=True` gives the paper's form.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxossl.errors import InputError
from jaxossl.scores.confidence import Logits, margin, max_softmax, own_and_rest
from jaxossl.theory.bound import Bound, at_most
from jaxossl.theory.jacobians import Function, confidence_gap, local_beta, value_and_rows
from jaxossl.theory.norms import diameter, norm, root


def lemma1(
    logits: Function, x: Array, beta: ArrayLike | None = None, *, tight: bool = False
) -> Bound:
    """‖∇s‖ ≤ β(K − 1)e^(−m), or the smaller β s(1 − s) if `tight`.

    `beta` defaults to β(x). Valid if the top class is unique and `beta` is at least β(x).
    """
    return lemma1_from_jacobian(*value_and_rows(logits, x), beta, tight=tight)


def lemma1_from_jacobian(
    outputs: Logits,
    rows: Float[Array, "*batch classes inputs"],
    beta: ArrayLike | None = None,
    *,
    tight: bool = False,
) -> Bound:
    """`lemma1`, for a caller who has the logits and their flattened Jacobian already."""
    local = diameter(rows)
    beta = local if beta is None else beta
    weights = jax.grad(lambda values: confidence_gap(values).sum())(outputs)
    gradient = jnp.sum(weights[..., None] * (rows - rows[..., :1, :]), axis=-2)  # weights sum to 0
    if tight:
        factor = max_softmax(outputs) * confidence_gap(outputs)
    else:
        factor = _gap_limit(outputs, margin(outputs))
    return Bound(norm(gradient), factor * beta, (margin(outputs) > 0) & at_most(local, beta))


def perturbation_variance(logits: Function, x: Array, deltas: Array) -> Float[Array, "*batch"]:
    """The variance of s(x + δ) over the first axis of `deltas`, divided by their count.

    `deltas` is `(draws, *batch, *input)`, or `(draws, *input)` to perturb all samples alike.
    """
    return confidence_gap(logits(x + _for_each_sample(deltas, x))).var(axis=0)


def theorem1(
    logits: Function,
    x: Array,
    deltas: Array,
    beta: ArrayLike | None = None,
    *,
    intervals: int = 4,
    certify: bool = False,
    printed: bool = False,
) -> Bound:
    """Var s(x + δ) ≤ e^(2ε) β²(K − 1)² e^(−2m) σ², where σ² is the mean of ‖δ‖².

    ε is m(x) less the least margin on a grid along the segments from x to x + δ. Valid if the
    class is kept on the whole grid, and no logit difference is steeper there than `beta`.

    Args:
        logits: The network.
        x: The samples.
        deltas: As for `perturbation_variance`.
        beta: Defaults to the larger of β(x) and the steepest slope on the grid.
        intervals: Steps along each segment. Each costs a forward pass for every δ.
        certify: Lower the least margin by β‖δ‖/(2·intervals), so that no dip between grid points
            can be missed. It needs a `beta` that is known to hold, such as `certified_beta`.
        printed: Leave out e^(2ε), as the paper does. This is not a bound.
    """
    if intervals < 1:
        raise InputError(f"intervals={intervals}, but a segment needs 1 or more. Raise it.")
    if certify and beta is None:
        raise InputError(
            "certify=True needs a beta that holds between the grid points, and the default is "
            "an estimate. Pass beta=certified_beta(model, image_shape)."
        )
    deltas = _for_each_sample(deltas, x)
    start = logits(x)
    ahead = logits(jnp.stack([x + deltas * (i / intervals) for i in range(1, intervals + 1)]))
    path = jnp.concatenate([jnp.broadcast_to(start, ahead[:1].shape), ahead])
    lengths = norm(deltas, batch_axes=start.ndim)  # one for each draw and sample
    steps = lengths / intervals
    steepest = _slope(path[:-1], path[1:], steps).max(axis=(0, 1))
    if beta is None:
        beta = jnp.maximum(local_beta(logits, x), steepest)

    margins = _margin_of(start.argmax(axis=-1), path).min(axis=0)
    least = (margins - beta * steps / 2 if certify else margins).min(axis=0)
    sigma = root(jnp.mean(lengths**2, axis=0))
    deviation = beta * sigma * _gap_limit(start, margin(start) if printed else least)
    valid = (least > 0) & at_most(steepest, beta)
    return Bound(confidence_gap(ahead[-1]).var(axis=0), deviation**2, valid)


def proposition1(
    logits: Function,
    features: Function,
    x: Array,
    view: Array,
    beta: ArrayLike | None = None,
    *,
    printed: bool = False,
) -> Bound:
    """|s(x) − s(x′)| ≤ e^ε β (K − 1) e^(−m(x)) ‖φ(x) − φ(x′)‖, with ε = max(0, m(x) − m(x′)).

    `beta` is on features: `feature_beta` of a linear head. It defaults to the slope between the
    two views, the least that can hold. Valid if both views get the same class and `beta` covers
    that slope. `printed` leaves out e^ε, as the paper does; that is not a bound.
    """
    first, second = logits(x), logits(view)
    change, reach, covered = _view_change(first, second, features(x) - features(view), beta)
    # The margin is concave along a straight line of logits, so its least value is at an end.
    least = jnp.minimum(margin(first), _margin_of(first.argmax(axis=-1), second))
    bound = reach * _gap_limit(first, margin(first) if printed else least)
    return Bound(change, bound, covered & (least > 0))


def confidence_change(
    logits: Function, features: Function, x: Array, view: Array, beta: ArrayLike | None = None
) -> Bound:
    """|s(x) − s(x′)| ≤ min(βd/4, (K − 1)e^(−m(x))(e^(βd) − 1)), also where the class changes.

    d is the distance between the features, and `beta` is as for `proposition1`.
    """
    first, second = logits(x), logits(view)
    change, reach, covered = _view_change(first, second, features(x) - features(view), beta)
    # Factored so that e^(βd) cannot overflow. Where the cap acts, βd/4 is the smaller term.
    lowest_margin = jnp.maximum(margin(first) - reach, -40)
    growth = _gap_limit(first, lowest_margin) * -jnp.expm1(-reach)
    return Bound(change, jnp.minimum(reach / 4, growth), covered)


def _view_change(
    first: Logits, second: Logits, feature_shift: Array, beta: ArrayLike | None
) -> tuple[Array, Array, Array]:
    """|Δs|, the most that β lets a logit difference move, and whether they all kept to that."""
    moved = jnp.ptp(second - first, axis=-1)
    reach = moved if beta is None else norm(feature_shift) * beta
    return jnp.abs(confidence_gap(first) - confidence_gap(second)), reach, at_most(moved, reach)


def _gap_limit(outputs: Logits, margins: Array) -> Array:
    """(K − 1)e^(−m), the most that 1 − s can be at that margin."""
    return (outputs.shape[-1] - 1) * jnp.exp(-margins)


def _margin_of(label: Array, outputs: Logits) -> Array:
    """The lead of class `label` over the best other class; negative once it has lost."""
    own, rest = own_and_rest(outputs, label)
    return own - rest.max(axis=-1)


def _slope(first: Logits, second: Logits, distance: Array) -> Array:
    """The largest change in a difference of two logits, over the distance."""
    return jnp.ptp(second - first, axis=-1) / jnp.where(distance > 0, distance, jnp.inf)


def _for_each_sample(deltas: Array, x: Array) -> Array:
    shared_axes = tuple(range(1, x.ndim + 2 - deltas.ndim))
    return jnp.broadcast_to(jnp.expand_dims(deltas, shared_axes), (len(deltas), *x.shape))
