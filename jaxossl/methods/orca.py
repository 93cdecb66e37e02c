"""ORCA: open-world semi-supervised learning (Cao et al., 2022, arXiv:2102.03526).

Extra outputs take the novel classes. Similar images must get the same prediction, all outputs must
be used, and a margin holds the known classes back for as long as the pool is uncertain.
"""

from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import softmax

from jaxossl import augment
from jaxossl.methods import losses, optimizers
from jaxossl.methods.shared.contrastive import PRETRAINING_STEPS, pretraining_stage
from jaxossl.models.open_heads import CosineLogits, KnownOutputs
from jaxossl.scores.from_heads import NovelOutputs
from jaxossl.training.method import Method, Verdict
from jaxossl.training.rounds import Memory, Round, Task
from jaxossl.training.stage import Batch, Net, Stage, Stream, Terms
from jaxossl.vectors import unit

SCALE, LARGEST_MARGIN = 10.0, 0.5
STEPS = 19_400  # 200 epochs of CIFAR


@dataclass(frozen=True, kw_only=True)
class Orca(Method):
    """Defaults follow the authors' CIFAR runs.

    Attributes:
        pretrain: Start with SimCLR, and then train only the backbone's last layers.
        novel_classes: How many unknown classes the pool holds. By default, as many as are known.
    """

    paper_steps = PRETRAINING_STEPS + STEPS

    pretrain: bool = True
    novel_classes: int | None = None
    batch_size: int = 128
    unlabeled_batch_size: int = 384
    pretrain_batch_size: int = 1024
    rate: float = 0.1
    weight_decay: float = 5e-4

    def stages(self, task: Task) -> list[Stage]:
        view = partial(augment.weak, padding="zero")
        outputs = task.classes + (self.novel_classes or task.classes)
        drops = optimizers.stepped(0.1, at=(0.7, 0.9))
        main = Stage(
            name="open-world",
            share=STEPS,
            streams=(
                Stream("labeled", self.batch_size, {"labeled": view, "labeled again": view}),
                Stream("pool", self.unlabeled_batch_size, {"pool": view, "pool again": view}),
            ),
            heads={"open": CosineLogits(outputs, SCALE), "logits": KnownOutputs(task.classes)},
            loss=self.loss,
            optimizer=optimizers.sgd(
                self.rate, self.weight_decay, drops, nesterov=False, decay_all=True
            ),
            average=0,
            begin=lambda run: run.memory.update(margin=np.float32(LARGEST_MARGIN)),
            refresh=self.measure_uncertainty,
            rounds=200,
        )
        if not self.pretrain:
            return [main]
        simclr = pretraining_stage(self.pretrain_batch_size)
        fixed = {("backbone", name) for name in early_layers(task)}
        return [simclr, replace(main, frozen=lambda path: path[:2] in fixed)]

    def loss(self, net: Net, batch: Batch, memory: Memory) -> tuple[Terms, Memory]:
        [first] = net(jnp.concatenate([batch["labeled"], batch["pool"]]))
        [second] = net(jnp.concatenate([batch["labeled again"], batch["pool again"]]))
        logits, labels = first["open"], batch.labels["labeled"]
        count = len(labels)
        # The margin is added, not subtracted: it makes the labeled images easier.
        eased = logits[:count] + SCALE * memory["margin"] * jax.nn.one_hot(labels, logits.shape[1])

        # Each image must agree with a partner: a random image of its class if it is labeled, and
        # its nearest neighbour in the batch if not.
        others = ~jnp.eye(len(logits), dtype=bool)
        peers = (labels[:, None] == labels) & others[:count, :count]
        peer = jnp.where(peers.any(axis=1), losses.draw_among(batch.key, peers), jnp.arange(count))
        z = unit(first["features"])
        nearest = jnp.where(others[count:], z[count:] @ z.T, -jnp.inf).argmax(axis=1)
        partners = second["open"][jnp.concatenate([peer, nearest])]
        agreement = jax.nn.log_softmax(logits) + jax.nn.log_softmax(partners)
        return {
            "supervised": losses.cross_entropy(eased, labels).mean(),
            "pairs": -jax.nn.logsumexp(agreement, axis=-1).mean(),
            "balance": -losses.entropy_of_mean(logits),
        }, memory

    def measure_uncertainty(self, run: Round) -> None:
        confidence = softmax(run.scan(run.sample)["open"], axis=1).max(axis=1).mean()
        run.memory["margin"] = run.log["margin"] = min(LARGEST_MARGIN, 1 - confidence)

    def finish(self, run: Round) -> Verdict:
        return Verdict(detector=NovelOutputs())


@dataclass(frozen=True, kw_only=True)
class OrcaNoPretrain(Orca):
    paper_steps = STEPS

    pretrain: bool = False


def early_layers(task: Task) -> list[str]:
    """The backbone's first layers, up to a quarter of its parameters.

    In the paper's ResNet-18, and in a WideResNet, these are all but the last group of blocks.
    """
    sizes = {}

    def record(images: jax.Array) -> None:
        # Only inside the traced function are the layers still in the order of their use.
        for name, layer in task.backbone.init(jax.random.key(0), images, False)["params"].items():
            sizes[name] = sum(leaf.size for leaf in jax.tree.leaves(layer))

    jax.eval_shape(record, jax.ShapeDtypeStruct((1, *task.image_shape), jnp.float32))
    totals = np.cumsum(list(sizes.values()))
    return [name for name, total in zip(sizes, totals, strict=True) if total <= totals[-1] / 4]
