"""OpenCoS (Park et al., 2021, arXiv:2107.08943), in its FixMatch form.

SimCLR's projections split the pool once. Images near a class prototype go to FixMatch, and the
most confident of them count as labeled. The rest get soft labels, and their own BatchNorm layers.
"""

from dataclasses import dataclass, replace

import flax.struct
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Float
from scipy.special import log_softmax, softmax

from jaxossl import augment
from jaxossl.frozen.classifier import regress
from jaxossl.methods import losses, optimizers
from jaxossl.methods.shared.contrastive import PRETRAINING_STEPS, pretraining_stage
from jaxossl.methods.shared.promotion import promote
from jaxossl.models.heads import Linear
from jaxossl.models.network import Model, Outputs, Variables
from jaxossl.scores.detectors import Scores
from jaxossl.settings import Fraction, Positive
from jaxossl.storage import storable
from jaxossl.training.method import Method, Verdict
from jaxossl.training.rounds import Memory, Round, Task
from jaxossl.training.stage import Batch, Net, Stage, Stream, Terms
from jaxossl.vectors import cosines

STEPS = 50_000
PENALTY = 1e-4  # of the logistic regression that chooses which images count as labeled


@dataclass(frozen=True, kw_only=True)
class OpenCos(Method):
    """Defaults follow the authors' documented commands.

    Attributes:
        spread: The pool is split this many standard deviations under the labeled images' score.
        temperature, soft_label_weight: Of the soft labels of the images that are left out.
        promoted: The share of the kept images that count as labeled.
    """

    paper_steps = PRETRAINING_STEPS + STEPS

    batch_size: int = 64
    unlabeled_batch_size: int = 448
    pretrain_batch_size: int = 1024
    rate: float = 0.03
    threshold: Fraction = 0.95
    spread: float = 2.0
    temperature: Positive = 0.1
    soft_label_weight: float = 0.5
    promoted: Fraction = 0.1

    def stages(self, task: Task) -> list[Stage]:
        simclr = pretraining_stage(self.pretrain_batch_size)
        size, views = self.unlabeled_batch_size, {"weak": augment.weak, "strong": augment.strong}
        fine_tuning = Stage(
            name="fine-tuning",
            share=STEPS,
            streams=(
                Stream("labeled", self.batch_size, {"labeled": augment.weak}),
                Stream("kept", size, views),
                Stream("left out", size, {"left out": augment.weak}),
            ),
            heads={"logits": Linear(task.classes)},
            loss=self.loss,
            optimizer=optimizers.sgd(self.rate, weight_decay=0),
            start=_add_auxiliary_batch_norm,
            begin=self.split_pool,
        )
        return [simclr, fine_tuning]

    def split_pool(self, run: Round) -> None:
        task, encoder = run.task, run.finished["pretraining"]
        # The detector compares predictions with these prototypes, so both need the same precision.
        labeled, pool = (
            run.scan(rows, model=encoder, exact=True) for rows in (task.labeled, run.sample)
        )
        labels = task.labels[task.labeled]
        means = [labeled["projection"][labels == k].mean(axis=0) for k in range(task.classes)]
        prototypes = run.archive["prototypes"] = np.stack(means)
        known, near = (np.asarray(cosines(x["projection"], prototypes)) for x in (labeled, pool))
        scores = known.max(axis=1)
        kept = near.max(axis=1) > scores.mean() - self.spread * scores.std()
        run.memory["kept"] = task.spread(run.sample, kept)
        run.memory["left out"] = task.spread(run.sample, ~kept)
        run.memory["soft labels"] = task.spread(run.sample, softmax(near / self.temperature, 1))

        kernel, bias = regress(labeled["features"], labels, 1 / (PENALTY * len(labels)))
        log_p = log_softmax(pool["features"][kept].astype(float) @ kernel + bias, axis=1)
        best = np.argsort(-log_p.max(axis=1), kind="stable")[: int(self.promoted * kept.sum())]
        promote(run, run.sample[kept][best], log_p[best].argmax(axis=1), balanced=True)

    def loss(self, net: Net, batch: Batch, memory: Memory) -> tuple[Terms, Memory]:
        labeled, weak, strong = net(batch["labeled"], batch["weak"], batch["strong"])
        pseudo = losses.pseudo_label(weak["logits"], strong["logits"], self.threshold)
        # No prediction uses the auxiliary layers, so they need no running statistics.
        params = flatten_dict(net.params) | flatten_dict(net.params["auxiliary"])
        [left_out] = replace(net, params=unflatten_dict(params))(batch["left out"], update=False)
        targets = memory["soft labels"][batch.rows["left out"]]
        soft = losses.soft_cross_entropy(left_out["logits"], targets)
        return {
            "supervised": losses.cross_entropy(labeled["logits"], batch.labels["labeled"]).mean(),
            "pseudo_label": (batch.drawn["weak"] * pseudo).mean(),
            "soft_label": self.soft_label_weight * (batch.drawn["left out"] * soft).mean(),
        }, memory

    def finish(self, run: Round) -> Verdict:
        encoder, prototypes = run.finished["pretraining"], run.archive["prototypes"]
        return Verdict(detector=PrototypeDistance(encoder, prototypes))


def _add_auxiliary_batch_norm(variables: Variables, run: Round) -> Variables:
    """A second scale and bias for every layer that keeps batch statistics."""
    layers = {path[:-1] for path in flatten_dict(variables.get("batch_stats", {}))}
    copies = {
        path: x for path, x in flatten_dict(variables["params"]).items() if path[:-1] in layers
    }
    return {**variables, "params": {**variables["params"], "auxiliary": unflatten_dict(copies)}}


@storable
@flax.struct.dataclass
class PrototypeDistance:
    """Minus the greatest cosine between the `encoder`'s projection and a prototype."""

    encoder: Model
    prototypes: Float[Array, "classes width"]

    def __call__(self, model: Model, images: Array, outputs: Outputs) -> Scores:
        return -cosines(self.encoder(images)["projection"], self.prototypes).max(axis=-1)
