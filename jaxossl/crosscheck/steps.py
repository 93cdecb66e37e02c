"""The same training steps on both sides. Ours go through the trainer's own `Learner.step`."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
import optax
import torch
from torch import Tensor, nn

from jaxossl.crosscheck.bench import GRADIENTS, STEPS, VALUES, Bench, Comparison, tensor
from jaxossl.crosscheck.kinks import avoid_kinks
from jaxossl.exchange.names import Renames, Weights, to_torch
from jaxossl.training.rounds import Memory, Round
from jaxossl.training.stage import Batch, Net, Stage
from jaxossl.training.step import Learner

# It gets the views, and `of(source, name)`: the memory's `name` at the rows drawn from `source`.
Loss = Callable[[dict[str, Tensor], Callable[[str, str], Tensor]], dict[str, Tensor]]
Updates = Callable[[nn.Module, int], Iterable[torch.optim.Optimizer]]


def take_steps(
    bench: Bench,
    stage: Stage,
    run: Round,
    renames: Renames,
    net: nn.Module,
    loss: Loss,
    updates: Updates,
    stage_steps: int,
) -> Iterator[Comparison]:
    """The first `STEPS` of a stage that is `stage_steps` long.

    In float32, rounding soon flips a ReLU and two free runs drift apart. So a copy of the reference
    also applies its optimiser to our gradients, which tests the update rule without that drift.
    """
    dtype: Any = np.float64 if bench.float64 else np.float32
    batches = bench.batches(stage, run.memory)
    net.train().to(torch.float64 if bench.float64 else torch.float32)

    def their_terms(rows: tuple, views: dict[str, np.ndarray]) -> dict[str, Tensor]:
        drawn = dict(zip((stream.source for stream in stage.streams), rows, strict=True))

        def of(source: str, name: str) -> Tensor:
            values = torch.tensor(run.memory[name][drawn[source]])
            return values if values.is_floating_point() else values.long()

        return loss({name: tensor(view.astype(dtype)) for name, view in views.items()}, of)

    if not bench.float64:
        avoid_kinks(net, lambda: their_terms(*batches[0]))
    network, follower, start = run.model.network, copy.deepcopy(net), _parameters(net)
    variables = {**run.model.variables, **bench.model(net, network, renames).variables}
    ours = _our_steps(Learner(stage, network, True), variables, run, stage_steps, batches, dtype)
    optimizers = updates(net, stage_steps), updates(follower, stage_steps)
    steps = zip(batches, ours, *optimizers, strict=False)

    for step, (batch, (our_terms, *trees), optimizer, following) in enumerate(steps):
        gradients, weights = (to_torch({"params": tree}, renames) for tree in trees)
        for name, parameter in follower.named_parameters():
            parameter.grad = torch.tensor(gradients[name])
        following.step()

        terms = their_terms(*batch)
        optimizer.zero_grad()
        torch.stack(list(terms.values())).sum().backward()
        if step == 0:
            for name in terms | our_terms:
                yield f"loss: {name}", our_terms[name], terms[name].item(), VALUES
            yield "gradients", gradients, _parameters(net, "grad"), GRADIENTS
        optimizer.step()

    def change(weights: Weights) -> Weights:
        return {name: weights[name] - start[name] for name in start}

    followed = change(_parameters(follower))
    yield f"change in {STEPS} steps, same gradients", change(weights), followed, GRADIENTS
    yield f"weights after {STEPS} steps", weights, _parameters(net), 1e-6 if bench.float64 else None


def _our_steps(
    learner: Learner, variables: Any, run: Round, stage_steps: int, batches: list, dtype: Any
) -> Iterator[tuple[Any, Any, Any]]:
    """Each step's terms, gradients and new parameters."""
    stage = learner.stage
    keep_gradients = optax.GradientTransformation(lambda params: params, lambda new, *_: (new, new))

    def loss(net: Net, batch: Batch, memory: Memory) -> Any:
        net.dtype = dtype  # an accelerator would train in bfloat16
        return stage.loss(net, batch, memory)

    def optimizer(steps: Any) -> optax.GradientTransformation:
        return optax.chain(keep_gradients, stage.optimizer(steps.astype(dtype)))

    def cast(tree: Any) -> Any:
        return jax.tree.map(lambda array: np.asarray(array, dtype), tree)

    recorded = dataclasses.replace(stage, loss=loss, optimizer=optimizer, average=0.0)
    learner = dataclasses.replace(learner, stage=recorded)
    step, key = jax.jit(learner.step), np.zeros(2, np.uint32)
    with jax.enable_x64(dtype is np.float64):
        state = jax.jit(learner.first_state)(cast(variables), run.memory, stage_steps, key)
    for rows, views in batches:
        with jax.enable_x64(dtype is np.float64):
            state, terms = step(state, rows, cast(views))
        yield jax.device_get((terms, state.optimizer[0], state.variables["params"]))


def _parameters(net: nn.Module, attribute: str = "data") -> Weights:
    return {name: getattr(p, attribute).numpy().copy() for name, p in net.named_parameters()}
