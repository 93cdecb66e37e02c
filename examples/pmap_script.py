"""A method's own training step under `jax.pmap`, on two classes of made-up images."""

import jax
import numpy as np

from jaxossl import augment, scores
from jaxossl.methods import Task
from jaxossl.methods.supervised import Supervised
from jaxossl.models import SmallNet
from jaxossl.training import Learner, Sampler, first_state

labels, steps, devices = np.arange(64) % 2, 30, jax.local_device_count()
noise = np.random.default_rng(0).integers(0, 100, (64, 8, 8, 1))
images = np.uint8(noise + 150 * labels[:, None, None, None])
task = Task(take=images.__getitem__, labels=labels, classes=2, backbone=SmallNet(8))

[stage] = Supervised(batch_size=32, strong_views=False).stages(task)
learner = Learner.of(stage, task)
first = jax.device_get(first_state(learner, task, steps))
sampler = Sampler(stage.streams, first.memory)


def deal(tree):  # each device takes a part of the rows
    return jax.tree.map(lambda x: x.reshape(devices, -1, *x.shape[1:]), tree)


def step(state, rows, pixels):
    key = jax.random.fold_in(jax.random.wrap_key_data(state.key), jax.lax.axis_index("batch"))
    views = learner.views(jax.random.key_data(key), state.step, pixels)
    return learner.step(state, rows, views, axis_name="batch")


def score(model, pixels):
    x = pixels / 255
    views = scores.fixed_views(augment.weak, x, 4, mirror=True)
    instability = scores.instability(lambda x: model(x)["features"], x, views)
    return scores.margin(model(x)["logits"]), instability


parallel_step = jax.pmap(step, axis_name="batch")
state = jax.tree.map(lambda x: np.stack([x] * devices), first)
for number in range(steps):
    rows = tuple(drawn[0] for drawn in sampler.draw(number, 1))
    state, terms = parallel_step(state, deal(rows), deal(tuple(map(task.take, rows))))

margin, instability = jax.pmap(score)(learner.model(state), deal(images))
print(f"loss {terms['supervised'][0]:.3f}, mean margin {margin.mean():.2f}")
