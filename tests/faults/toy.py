"""A method that compiles in a moment, yet has two stages, refreshes and every kind of state."""

import json
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from jaxossl.methods import Method, Stage, Stream, Task, losses, optimizers
from jaxossl.models.heads import Linear
from jaxossl.training.table import image_table
from jaxossl.training.trainer import Trainer
from tests.faults.flat import OneDenseLayer
from tests.helpers import open_set

METHOD, BACKBONE = f"{__file__}:Toy", f"{__file__}:OneDenseLayer"
TOY = ["--method", METHOD, "--backbone", BACKBONE]
STEPS = 24  # 8 in the first stage; the second refreshes before steps 8, 12, 16 and 20 of the run


def noisy(key, images, mirror):
    return images + 0.1 * jax.random.uniform(key, images.shape)


@dataclass(frozen=True, kw_only=True)
class Toy(Method):
    nan_from: int = 10**6  # a step of the second stage

    def stages(self, task):
        first = Stage(
            name="first",
            streams=(Stream("labeled", 8, {"labeled": noisy}),),
            heads={"logits": Linear(task.classes)},
            loss=self.loss,
            optimizer=optimizers.sgd(0.003),
            floor=1,
            begin=self.begin,
        )
        streams = (*first.streams, Stream("kept", 6, {"pool": noisy}))  # 6 rows for 4 devices
        rounds = {"refresh": self.refresh, "rounds": 4, "shortest_round": 1}
        return [first, replace(first, name="second", share=2, streams=streams, **rounds)]

    def begin(self, run):
        run.memory |= {"kept": run.memory["pool"], "visits": np.zeros(run.task.size, np.int32)}

    def loss(self, net, batch, memory):
        out = dict(zip(batch.images, net(*batch.images.values()), strict=True))
        terms = {"labels": losses.cross_entropy(out["labeled"]["logits"], batch.labels["labeled"])}
        if "pool" in out:
            fault = jnp.where(batch.step >= self.nan_from, jnp.nan, 0.1)
            terms["pool"] = fault * jnp.square(out["pool"]["logits"])
            memory = {**memory, "visits": memory["visits"].at[batch.rows["pool"]].add(1)}
        return {name: term.mean() for name, term in terms.items()}, memory

    def refresh(self, run):
        run.archive["total"] = run.archive.get("total", 0) + run.scan(run.sample, noisy)["logits"]
        run.memory["kept"] = run.task.spread(run.sample, run.rng.random(len(run.sample)) < 0.5)
        run.log["mean_logit"] = run.archive["total"].mean()


def toy_task(on_device=False, **changes):
    data = open_set(pool=37)
    (images, labels), pool = data["labeled"], data["unlabeled"]
    return Task(
        take=image_table(images, pool, on_device),
        labels=np.concatenate([labels, np.full(len(pool), -1)]),
        **{"classes": 3, "backbone": OneDenseLayer(), **changes},
    )


def toy_trainer(folder=None, method=None, task=None, **options):
    task = task or toy_task()
    options = {"checkpoint_seconds": 1e6, **options}  # never by the clock
    return Trainer(task, (method or Toy()).stages(task), STEPS, folder, **options)


def outcome(run):
    """All that a final round holds, as NumPy arrays."""
    return jax.device_get({"model": run.model.variables, "memory": run.memory, **run.archive})


def curves(folder):
    """The history without its times."""
    lines = (folder / "history.jsonl").read_text().splitlines()
    return [json.loads(line) | {"seconds": None} for line in lines]


def assert_close(actual, expected, tolerance=0.0):
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(
            a, b, rtol=tolerance, atol=tolerance, equal_nan=False
        ),
        actual,
        expected,
    )
