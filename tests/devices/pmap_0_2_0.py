"""The `pmap` example as the docs of 0.2.0 had it. It must keep running as it is."""

import jax
import numpy as np

from jaxossl import augment, scores
from jaxossl.methods import Task
from jaxossl.methods.supervised import Supervised
from jaxossl.models.backbones import build_backbone
from jaxossl.models.tiles import to_float
from jaxossl.training.trainer import Trainer

labels = np.arange(64) % 2
images = np.uint8(
    np.random.default_rng(0).integers(0, 100, (64, 8, 8, 1)) + 150 * labels[:, None, None, None]
)
task = Task(take=images.__getitem__, labels=labels, classes=2, backbone=build_backbone("small-8"))
trainer = Trainer(task, Supervised(batch_size=32, strong_views=False).stages(task), steps=30)
learner, first = trainer.learners[0], jax.device_get(trainer.first_state())
sampler, devices = trainer.sampler(first), jax.local_device_count()


def deal(tree):  # each device takes a part of the rows
    return jax.tree.map(lambda x: x.reshape(devices, -1, *x.shape[1:]), tree)


def step(state, rows, pixels):
    key = jax.random.fold_in(jax.random.wrap_key_data(state.key), jax.lax.axis_index("batch"))
    views = learner.views(jax.random.key_data(key), state.step, pixels)
    return learner.step(state, rows, views, axis_name="batch")


def score(model, pixels):
    x = to_float(pixels)
    views = scores.fixed_views(augment.weak, x, 4, mirror=True)
    return scores.doubt(model(x)["logits"]), scores.instability(
        lambda x: model(x)["features"], x, views
    )


parallel_step = jax.pmap(step, axis_name="batch")
state = jax.tree.map(lambda x: np.stack([x] * devices), first)
for number in range(30):
    rows = tuple(drawn[0] for drawn in sampler.draw(number, 1))
    state, terms = parallel_step(state, deal(rows), deal(tuple(map(task.take, rows))))

doubt, instability = jax.pmap(score)(learner.model(state), deal(images))
