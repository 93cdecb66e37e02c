"""A user's file: a backbone, a head, a detector and a method that jaxossl has never seen."""

from dataclasses import dataclass, replace

import flax.linen as nn
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

from jaxossl.methods.supervised import Supervised
from jaxossl.training.method import Verdict


class Dropped(nn.Module):
    @nn.compact
    def __call__(self, images, train):
        x = nn.tanh(nn.Conv(4, (3, 3), strides=2)(images))
        x = nn.Dropout(0.2, deterministic=not train)(x.reshape(len(x), -1))
        return nn.Dense(12)(x)


class Normed(nn.Module):
    @nn.compact
    def __call__(self, images, train):
        x = nn.BatchNorm(use_running_average=not train)(nn.Conv(6, (3, 3))(images))
        return nn.gelu(x).mean(axis=(1, 2))


class Cosine(nn.Module):
    size: int

    @nn.compact
    def __call__(self, outputs, train):
        x = outputs["features"]
        return 5 * nn.Dense(self.size)(x / jnp.linalg.norm(x, axis=-1, keepdims=True))


@flax.struct.dataclass
class Distance:
    centre: jax.Array
    weight: float

    def __call__(self, model, images, outputs):
        darker = model(images / 2)["features"]
        return jnp.square(outputs["features"] - self.centre).sum(-1) + self.weight * darker[:, 0]


@dataclass(frozen=True, kw_only=True)
class Mine(Supervised):
    def stages(self, task):
        return [replace(s, heads={"logits": Cosine(task.classes)}) for s in super().stages(task)]

    def finish(self, run):
        return Verdict(detector=Distance(run.scan(run.task.labeled)["features"].mean(0), 0.5))


class CallsBack(nn.Module):
    @nn.compact
    def __call__(self, images, train):
        x = images.reshape(len(images), -1)
        shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return nn.Dense(4)(jax.pure_callback(np.sqrt, shape, abs(x), vmap_method="sequential"))


class Unpooled(nn.Module):
    @nn.compact
    def __call__(self, images, train):
        return nn.Conv(4, (3, 3))(images)


class AlwaysDrops(nn.Module):
    @nn.compact
    def __call__(self, images, train):
        return nn.Dropout(0.5, deterministic=False)(images.reshape(len(images), -1))
