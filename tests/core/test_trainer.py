"""A toy method of two stages, the second with a look-ahead step, proves the interface."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxossl import augment
from jaxossl.methods import Method, Stage, Stream, Task, losses, optimizers
from jaxossl.models.heads import Linear
from jaxossl.models.small import SmallNet
from jaxossl.training.table import image_table
from jaxossl.training.trainer import Trainer
from tests.helpers import shapes


@dataclass(frozen=True, kw_only=True)
class Toy(Method):
    """Stage 2 learns how far to trust each of two label columns, of which the second is wrong."""

    def stages(self, task):
        first = Stage(
            name="first",
            streams=(Stream("labeled", 16, {"x": augment.plain}),),
            heads={"logits": Linear(task.classes)},
            loss=lambda net, batch, memory: ({"clean": self.clean(net, batch)}, memory),
            optimizer=optimizers.adam(0.01),
        )
        second = replace(
            first,
            name="second",
            streams=(*first.streams, Stream("pool", 16, {"u": augment.plain})),
            loss=self.weighted,
            begin=self.begin,
            refresh=self.guess,
            rounds=2,
            shortest_round=1,
            look_ahead=self.look_ahead,
            frozen=lambda path: path[:2] == ("backbone", "conv0"),
        )
        return [first, second]

    def clean(self, net, batch):
        return losses.cross_entropy(net(batch["x"])[0]["logits"], batch.labels["x"]).mean()

    def begin(self, run):
        run.memory |= {"trust": np.zeros(2, np.float32), "guess": np.zeros(run.task.size, np.int32)}
        run.archive["rounds"] = 0

    def guess(self, run):
        run.memory["guess"][run.sample] = run.scan(run.sample)["logits"].argmax(1)
        run.archive["rounds"] += 1

    def weighted(self, net, batch, memory):
        logits, guess = net(batch["u"])[0]["logits"], memory["guess"][batch.rows["u"]]
        columns = jnp.stack([losses.cross_entropy(logits, (guess + k) % 3).mean() for k in (0, 1)])
        return {"weighted": jax.nn.softmax(memory["trust"]) @ columns}, memory

    def look_ahead(self, net, batch, memory):
        def clean_after_update(trust):
            def inner(params):
                terms, _ = self.weighted(
                    replace(net, params=params), batch, memory | {"trust": trust}
                )
                return terms["weighted"]

            ahead = jax.tree.map(lambda p, g: p - 0.01 * g, net.params, jax.grad(inner)(net.params))
            return self.clean(replace(net, params=ahead), batch)

        return memory | {
            "trust": memory["trust"] - jnp.sign(jax.grad(clean_after_update)(memory["trust"]))
        }


@pytest.fixture(scope="module")
def trained():
    labels, hidden = np.arange(12) % 3, np.arange(60) % 3
    table = image_table(shapes(labels), shapes(hidden, seed=1))
    task = Task(
        take=table, labels=np.r_[labels, -np.ones(60, int)], classes=3, backbone=SmallNet(4)
    )
    return Trainer(task, Toy().stages(task), steps=80).train(), hidden


def test_the_look_ahead_learns_to_distrust_wrong_labels(trained):
    run, hidden = trained
    assert run.memory["trust"][0] > run.memory["trust"][1] + 4
    np.testing.assert_array_equal(run.scan(run.task.pool)["logits"].argmax(1), hidden)
    assert run.archive["rounds"] == 2


def test_a_stage_inherits_weights_and_keeps_the_frozen_ones(trained):
    run, _ = trained
    before, after = (m.variables["params"]["backbone"] for m in (run.finished["first"], run.model))
    np.testing.assert_array_equal(before["conv0"]["kernel"], after["conv0"]["kernel"])
    assert np.abs(before["conv1a"]["kernel"] - after["conv1a"]["kernel"]).max() > 1e-3
