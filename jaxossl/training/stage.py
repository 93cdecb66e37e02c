"""What a stage declares, and what its loss is given."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxossl.augment import View
from jaxossl.models.network import Network, Outputs, Variables
from jaxossl.models.scaling import Standardise
from jaxossl.training.rounds import Memory, Round

if TYPE_CHECKING:
    import optax

Terms = dict[str, Array]  # named scalars, which the trainer sums and logs
# The number of steps is a traced value, so that runs of any length share one compiled step.
Optimizer = Callable[[Array], "optax.GradientTransformation"]


@dataclass(frozen=True)
class Stream:
    """A batch of `size` rows at each step, drawn with replacement, and its augmented views.

    Attributes:
        source: The entry of the memory that holds each row's sampling weight. It is read anew
            after every refresh. While all are 0, the pool is drawn from: see `Batch.drawn`.
        passes: How often the loss runs each view through the network. Budgets of images count this.
    """

    source: str
    size: int
    views: Mapping[str, View]
    passes: int = 1


@dataclass(frozen=True)
class Batch:
    """One step's input. `batch[view]` is that view's images; all else is by view name, too."""

    images: Mapping[str, Float[Array, "size height width channels"]]
    rows: Mapping[str, Int[Array, " size"]]  # in the image table
    labels: Mapping[str, Int[Array, " size"]]
    drawn: Mapping[str, Float[Array, " size"]]  # 0 where the stream's source was empty, else 1
    key: Array
    step: Int[Array, ""]  # within the stage
    progress: Float[Array, ""]  # step / the stage's steps, so ramps scale with the run

    def __getitem__(self, view: str) -> Array:
        return self.images[view]


@dataclass
class Net:
    """The network in training mode, as a loss calls it. It collects BatchNorm's statistics.

    `dataclasses.replace(net, params=...)` gives the same network at other parameters.
    """

    network: Network
    params: Variables
    statistics: Variables  # every collection but "params"
    key: Array
    dtype: Any

    def __call__(self, *views: Array, update: bool = True) -> list[Outputs]:
        """One pass over all `views` together, split again into one output for each.

        With `update=False` the pass uses its batch statistics but leaves the running ones alone.
        """
        self.key, key = jax.random.split(self.key)
        outputs, changed = self.network.apply(
            {"params": self.params, **self.statistics},
            jnp.concatenate(views),
            train=True,
            dtype=self.dtype,
            rngs={"dropout": key},
            mutable=["batch_stats"],
        )
        if update:
            self.statistics = {**self.statistics, **changed}
        ends = np.cumsum([len(view) for view in views])
        return [
            {name: output[end - len(view) : end] for name, output in outputs.items()}
            for view, end in zip(views, ends, strict=True)
        ]


@dataclass(frozen=True, kw_only=True)
class Stage:
    """A stretch of training with one network, one loss and fixed shapes. It compiles once.

    Attributes:
        streams: The batches that each step draws.
        heads: The heads on the backbone's features, by name. "logits" is the classifier.
        loss: Returns named scalars, whose sum is minimised, and the memory for the next step.
        optimizer: Makes the Optax optimiser from the stage's number of steps.
        share, floor: Its part of the run's steps, and the fewest steps worth taking.
        ceiling: The most steps worth taking. The first stage gets the rest.
        backbone: Replaces the run's backbone.
        scaling: Normalises the images before the backbone.
        inherit: Start from the previous stage's backbone, and its heads of the same name.
        average: The decay of the weights' EMA, which scans and the final model use. With 0 they use
            the live weights. Early in a stage, the EMA spans only a tenth of the steps taken.
        frozen: Whether the parameter at a path such as ("backbone", "conv1", "kernel") is fixed.
        start: Changes the variables that the stage starts from.
        begin: Fills the memory before the first step.
        refresh: Runs on the host before each of `rounds` equal stretches of the stage.
        shortest_round, longest_round: Bounds on a round's steps, which win over `rounds`.
        look_ahead: Runs before the gradient step and returns the memory that the loss sees. It may
            differentiate through an update of its own.
    """

    name: str = "train"
    streams: tuple[Stream, ...]
    heads: Mapping[str, nn.Module]
    loss: Callable[[Net, Batch, Memory], tuple[Terms, Memory]]
    optimizer: Optimizer
    share: float = 1.0
    floor: int = 20
    ceiling: float = np.inf
    backbone: nn.Module | None = None
    scaling: nn.Module = field(default_factory=Standardise)
    inherit: bool = True
    average: float = 0.999
    frozen: Callable[[tuple[str, ...]], bool] | None = None
    start: Callable[[Variables, Round], Variables] | None = None
    begin: Callable[[Round], None] | None = None
    refresh: Callable[[Round], None] | None = None
    rounds: int = 1
    shortest_round: int = 25
    longest_round: int | None = None
    look_ahead: Callable[[Net, Batch, Memory], Memory] | None = None

    @property
    def images_per_step(self) -> int:
        return sum(stream.size * len(stream.views) * stream.passes for stream in self.streams)
