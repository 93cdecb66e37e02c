"""SCOMatch (Wang et al., ECCV 2024).

Unknown images are one more class. A queue of the pool images that looked least known serves as its
labels. One pool batch then self-trains all K + 1 outputs, and another the K known ones.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxossl import augment
from jaxossl.methods import losses, optimizers
from jaxossl.models.heads import Linear
from jaxossl.models.open_heads import KnownOutputs
from jaxossl.scores.from_heads import NovelOutputs
from jaxossl.settings import Fraction
from jaxossl.training.method import Method, Verdict
from jaxossl.training.rounds import Memory, Round, Task
from jaxossl.training.stage import Batch, Net, Stage, Stream, Terms

LOWEST, HIGHEST = 0.75, 0.95  # of the unknown class's threshold


@dataclass(frozen=True, kw_only=True)
class ScoMatch(Method):
    """Defaults follow the authors' CIFAR-10 run.

    Attributes:
        both_views: Train the open-set term on the weak view too, as they do on all other data.
    """

    paper_steps = 2**19

    batch_size: int = 64
    unlabeled_batch_size: int = 128
    rate: float = 0.03
    weight_decay: float = 5e-4
    threshold: Fraction = 0.95
    both_views: bool = False

    def stages(self, task: Task) -> list[Stage]:
        size, weak, strong = self.unlabeled_batch_size, augment.weak, augment.strong
        return [
            Stage(
                streams=(
                    # The second pass stands for as many images from the queue.
                    Stream("labeled", self.batch_size, {"labeled": weak}, passes=2),
                    Stream("pool", size, {"open weak": weak, "open strong": strong}),
                    Stream("pool", size, {"weak": weak, "strong": strong}),
                ),
                heads={
                    "open": Linear(task.classes + 1, bias=False),
                    "logits": KnownOutputs(task.classes),
                },
                loss=self.loss,
                optimizer=optimizers.sgd(self.rate, self.weight_decay),
                begin=self.begin,
            )
        ]

    def begin(self, run: Round) -> None:
        length = max(8 * run.task.classes, 256)
        run.memory |= {
            "queue": np.zeros((length, *run.task.image_shape), np.uint8),
            "queue scores": np.zeros(length, np.float32),
            "sure counts": np.zeros(2, np.float32),  # of known, then unknown predictions
            "unknown threshold": np.float32(HIGHEST),
        }

    def loss(self, net: Net, batch: Batch, memory: Memory) -> tuple[Terms, Memory]:
        memory = self.adapt_threshold(batch, memory)
        queued, counts = self.draw_from_queue(batch, memory)
        views = (batch[view] for view in ("open weak", "open strong", "weak", "strong"))
        labeled, queue, open_weak, open_strong, weak, strong = net(batch["labeled"], queued, *views)
        unknown = labeled["logits"].shape[-1]  # the number of the extra class

        r = jax.nn.softmax(jax.lax.stop_gradient(open_weak["open"]))
        guess, confidence = r.argmax(axis=-1), r.max(axis=-1)
        needed = jnp.where(guess == unknown, memory["unknown threshold"], self.threshold)
        students = (open_strong, open_weak) if self.both_views else (open_strong,)
        open_set = jnp.stack([losses.cross_entropy(s["open"], guess) for s in students])
        closed_set = losses.pseudo_label(weak["logits"], strong["logits"], self.threshold)
        terms = {
            "supervised": losses.cross_entropy(labeled["open"], batch.labels["labeled"]).mean(),
            "queue": (counts * -jax.nn.log_softmax(queue["open"])[:, unknown]).mean(),
            "open_set": ((confidence >= needed) * open_set).mean(),
            "closed_set": ((weak["open"].argmax(axis=-1) != unknown) * closed_set).mean(),
        }

        scores, slot = r[:, :unknown].max(axis=-1), batch.step % len(memory["queue"])
        least_known = jnp.take(batch["open weak"], scores.argmin(), axis=0)
        sure = (confidence > self.threshold) & jnp.stack([guess != unknown, guess == unknown])
        return terms, memory | {
            "queue": memory["queue"].at[slot].set(jnp.round(255 * least_known).astype(jnp.uint8)),
            "queue scores": memory["queue scores"].at[slot].set(scores.min()),
            "sure counts": memory["sure counts"] + sure.sum(axis=1),
        }

    def draw_from_queue(self, batch: Batch, memory: Memory) -> tuple[Array, Array]:
        """As many distinct entries as the batch has labels, and which of them count.

        Until the queue holds that many, the labeled images stand in, and none counts.
        """
        length = len(memory["queue"])
        size = min(len(batch["labeled"]), length)
        draws = jax.random.uniform(batch.key, (length,))
        order = jnp.where(jnp.arange(length) < batch.step, draws, -1)
        slots, ready = jax.lax.top_k(order, size)[1], batch.step >= size
        images = jnp.where(ready, memory["queue"][slots] / 255, batch["labeled"][:size])
        return images, ready & (memory["queue scores"][slots] < self.threshold)

    def adapt_threshold(self, batch: Batch, memory: Memory) -> Memory:
        """Twice a pass over the pool: the fewer sure unknown images, the lower their threshold."""
        period = jnp.maximum(1, jnp.count_nonzero(memory["pool"]) // (2 * len(batch["open weak"])))
        due, (known, unknown) = batch.step % period == 0, memory["sure counts"]
        adapted = jnp.clip(self.threshold * unknown / jnp.maximum(known, 1), LOWEST, HIGHEST)
        adapted = jnp.where(known > 0, adapted, HIGHEST)
        return memory | {
            "unknown threshold": jnp.where(due, adapted, memory["unknown threshold"]),
            "sure counts": jnp.where(due, 0, memory["sure counts"]),
        }

    def finish(self, run: Round) -> Verdict:
        return Verdict(detector=NovelOutputs())
