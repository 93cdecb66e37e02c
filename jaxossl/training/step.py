"""One training step as a pure function, and the jitted chunk that runs many of them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import path_aware_map
from jaxtyping import Array

from jaxossl import runtime
from jaxossl.models.network import Model, Network, Variables, jit_for
from jaxossl.models.tiles import to_float
from jaxossl.training.rounds import Memory, Task
from jaxossl.training.stage import Batch, Net, Stage, Terms
from jaxossl.training.weights import network_of

PerStream = tuple[Any, ...]  # one array for each of the stage's streams
Views = dict[str, Array]


@flax.struct.dataclass
class State:
    """All that changes within a stage.

    Attributes:
        step, steps: The steps taken, and the stage's length.
        key: The stage's random key, as raw data. Each step folds its number into it.
        variables: The live "params", and the other collections such as "batch_stats".
        ema: The exponential moving average of `variables`, or None if the stage keeps none.
        optimizer: The Optax state.
        memory: What the method carries from step to step.
    """

    step: Array
    steps: Array
    key: Array
    variables: Variables
    ema: Variables | None
    optimizer: Any
    memory: Memory


@dataclass(frozen=True, eq=False)
class Learner:
    """A stage bound to its network. `views` and `step` are pure, for `jax.jit` or `jax.pmap`."""

    stage: Stage
    network: Network
    mirror: bool

    @classmethod
    def of(cls, stage: Stage, task: Task) -> "Learner":
        """The learner of `stage`, on the task's backbone unless the stage has its own."""
        return cls(stage, network_of(stage, task), task.mirror)

    def first_state(self, variables: Variables, memory: Memory, steps: Any, key: Any) -> State:
        return State(
            step=jnp.zeros((), jnp.int32),
            steps=jnp.asarray(steps, jnp.int32),
            key=key,
            variables=variables,
            ema=variables if self.stage.average else None,
            optimizer=self.stage.optimizer(steps).init(variables["params"]),
            memory=memory,
        )

    def model(self, state: State) -> Model:
        """The network with the EMA of its weights, or the live ones if the stage keeps no EMA."""
        return Model(self.network, state.ema or state.variables)

    def views(self, key: Array, step: Array, images: PerStream) -> Views:
        """Augment each stream's uint8 `images` into all of its views. `key` is raw key data."""
        # Views take the even numbers and `step` the odd ones, so they never share a key.
        key = jax.random.fold_in(jax.random.wrap_key_data(key), 2 * step)
        sources = [
            (name, view, runtime.split_batch(to_float(pixels)))
            for stream, pixels in zip(self.stage.streams, images, strict=True)
            for name, view in stream.views.items()
        ]
        keys = jax.random.split(key, len(sources))
        return {
            name: view(key, pixels, mirror=self.mirror)
            for key, (name, view, pixels) in zip(keys, sources, strict=True)
        }

    def step(
        self, state: State, rows: PerStream, views: Views, axis_name: str | None = None
    ) -> tuple[State, Terms]:
        """One update. Under `jax.pmap`, gradients and statistics are averaged over `axis_name`."""
        stage, statistics = self.stage, dict(state.variables)
        params, memory = statistics.pop("params"), state.memory
        key = jax.random.fold_in(jax.random.wrap_key_data(state.key), 2 * state.step + 1)
        batch_key, net_key = jax.random.split(key)
        batch = self._batch(state, rows, views, batch_key)

        def net_at(params: Variables) -> Net:
            return Net(
                self.network, self._freeze(params), statistics, net_key, runtime.training_dtype()
            )

        if stage.look_ahead is not None:
            memory = stage.look_ahead(net_at(params), batch, memory)

        def total_loss(params: Variables) -> tuple[Array, Any]:
            net = net_at(params)
            terms, written = stage.loss(net, batch, memory)
            return sum(terms.values(), jnp.zeros(())), (terms, written, net.statistics)

        gradients, (terms, memory, moved) = jax.grad(total_loss, has_aux=True)(params)
        if axis_name is not None:
            gradients, terms, moved = jax.lax.pmean((gradients, terms, moved), axis_name)
        updates, optimizer = stage.optimizer(state.steps).update(gradients, state.optimizer, params)
        # Weight decay would move frozen parameters even without a gradient.
        updates = self._freeze(updates, jnp.zeros_like)
        variables = {"params": optax.apply_updates(params, updates), **moved}

        ema = state.ema
        if ema is not None:
            # The EMA decays faster at first, so that a short run forgets its random start.
            weight = jnp.maximum(1 - stage.average, 10 / (10 + state.step))
            ema = jax.tree.map(lambda old, new: old + weight * (new - old), ema, variables)
        after = State(state.step + 1, state.steps, state.key, variables, ema, optimizer, memory)
        return after, terms

    def _batch(self, state: State, rows: PerStream, views: Views, key: Array) -> Batch:
        streams = list(zip(self.stage.streams, rows, strict=True))
        by_view = {
            name: (stream.source, drawn) for stream, drawn in streams for name in stream.views
        }
        memory = state.memory
        return Batch(
            images={name: runtime.split_batch(view) for name, view in views.items()},
            rows={name: drawn for name, (_, drawn) in by_view.items()},
            labels={name: memory["labels"][drawn] for name, (_, drawn) in by_view.items()},
            drawn={
                name: jnp.sign(memory[source][drawn]) for name, (source, drawn) in by_view.items()
            },
            key=key,
            step=state.step,
            progress=state.step / state.steps,
        )

    def _freeze(self, tree: Any, fix: Callable[[Array], Array] = jax.lax.stop_gradient) -> Any:
        frozen: Any = self.stage.frozen
        if frozen is None:
            return tree
        return path_aware_map(lambda path, leaf: fix(leaf) if frozen(path) else leaf, tree)


Chunk = Any  # a jitted function


def compile_chunk(learner: Learner) -> Chunk:
    """`chunk(state, rows, images, count)` takes `count` steps and sums their terms.

    `rows` and `images` have a leading axis of steps, whose fixed length may exceed `count`. The
    state is donated. A chunk of one step has no loop, in which a CPU convolves 30 times slower.
    """

    def chunk(state: State, rows: PerStream, images: PerStream, count: Any) -> tuple[State, Terms]:
        def at(index: Any, tree: Any) -> Any:
            return jax.tree.map(lambda leaf: leaf[index], tree)

        length = len(rows[0])
        if length == 1:
            views = learner.views(state.key, state.step, at(0, images))
            return learner.step(state, at(0, rows), jax.lax.optimization_barrier(views))

        # Augmenting the whole chunk at once launches a few large kernels instead of many small.
        steps = state.step + jnp.arange(length)
        views = jax.vmap(learner.views, (None, 0, 0))(state.key, steps, images)

        def advance(carry: State, index: Array) -> tuple[State, Terms]:
            return learner.step(carry, at(index, rows), at(index, views))

        def body(index: Array, carry: tuple[State, Terms]) -> tuple[State, Terms]:
            after, terms = advance(carry[0], index)
            return after, jax.tree.map(jnp.add, carry[1], terms)

        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(advance, state, 0)[1])
        return jax.lax.fori_loop(0, count, body, (state, zeros))

    return jit_for(learner.network)(chunk, donate_argnums=0, out_shardings=runtime.replicated())
