"""A network small enough to restate in float64 NumPy, and made-up steps for any stage."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxossl.methods import Batch, Net, Round, Task
from jaxossl.models.network import Model, Network
from jaxossl.models.normalisation import batch_norm

SHAPE, WIDTH, LABELED, SIZE = (2, 2, 3), 5, 12, 60


class Toy(nn.Module):
    """Its BatchNorm makes every output depend on which images share a pass."""

    @nn.compact
    def __call__(self, x, train=False):
        x = nn.Dense(WIDTH, use_bias=False, name="dense")(x.reshape(len(x), -1))
        return jnp.tanh(batch_norm(x, train, "bn"))


class ToyMaps(nn.Module):
    """For a method that needs a feature map. Its 8 channels make 4 attention heads of 2."""

    @nn.compact
    def __call__(self, x, train=False):
        return jnp.tanh(nn.Dense(8, use_bias=False, name="dense")(x)).mean(axis=(1, 2))


def toy_task(classes, backbone=None, **more):
    images = np.random.default_rng(0).integers(256, size=(SIZE, *SHAPE), dtype=np.uint8)
    labels = np.where(np.arange(SIZE) < LABELED, np.arange(SIZE) % classes, -1)
    backbone = backbone or Toy()
    return Task(take=images.__getitem__, labels=labels, classes=classes, backbone=backbone, **more)


def random_like(tree, rng):
    """Weights under which some predictions are sure and some are not."""

    def draw(path, leaf):
        inputs = leaf.shape[0] if len(leaf.shape) == 2 else 50
        gain = 7 if path[-2].key == "logits" else 4 if inputs < 50 else 1.5
        values = rng.normal(0, gain / inputs**0.5, leaf.shape)
        return np.float32(1 + abs(values) if path[-1].key in ("var", "scale") else values)

    return jax.tree_util.tree_map_with_path(draw, tree)


def toy_model(stage, seed=0):
    network = Network(stage.backbone or Toy(), tuple(stage.heads.items()))
    shapes = jax.eval_shape(network.init, jax.random.key(0), np.zeros((1, *SHAPE), np.float32))
    return Model(network, random_like(shapes, np.random.default_rng(seed)))


def toy_round(stage, task, index=0, **finished):
    memory = {
        "labels": task.labels,
        "labeled": task.spread(task.labeled),
        "pool": task.spread(task.pool),
    }
    return Round(
        task=task,
        model=toy_model(stage),
        finished=finished,
        memory=memory,
        archive={},
        index=index,
        progress=0.0,
        sample=task.pool[:-8],
        rng=np.random.default_rng(0),
    )


def toy_batch(stage, task, progress, copies=1):
    """Random pixels, `copies` images a row. A filtered stream has some rows that do not count."""
    rng, images, rows, drawn = np.random.default_rng(1), {}, {}, {}
    labeled = [0, 1, task.classes, 0, 2 * task.classes, task.classes - 1]
    for number, stream in enumerate(stage.streams):
        chosen = {
            "labeled": np.roll(labeled, number),  # two labeled streams must differ
            "validation": task.held_out,
        }.get(stream.source, rng.choice(task.pool, 24))
        filtered = stream.source in ("kept", "left out")
        counts = np.float32(np.arange(len(chosen)) % 4 > 0 if filtered else np.ones(len(chosen)))
        for view in stream.views:
            images[view] = rng.random((copies * len(chosen), *SHAPE), np.float32)
            rows[view], drawn[view] = chosen, counts
    labels = {view: task.labels[chosen] for view, chosen in rows.items()}
    return Batch(images, rows, labels, drawn, jax.random.key(0), jnp.int32(130), progress)


def training_net(model, params):
    statistics = {"batch_stats": model.variables["batch_stats"]}
    return Net(model.network, params, statistics, jax.random.key(0), jnp.float32)


def float64(tree):
    return jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), tree)


def moved(tree, direction, distance):
    return jax.tree.map(lambda x, d: x + distance * d, float64(tree), float64(direction))


class Numpy:
    """`Toy` and the heads. A call is one pass, which gives the features of each view."""

    def __init__(self, params, statistics):
        self.params, self.statistics = float64(params), float64(statistics)

    def __call__(self, *views, train=True, update=True, bn=None):
        own = self.params["backbone"]
        x = np.concatenate(views).reshape(-1, np.prod(SHAPE)) @ own["dense"]["kernel"]
        z = np.tanh(self.normalise(x, "backbone", bn or own["bn"], train, update))
        return np.split(z, np.cumsum([len(view) for view in views])[:-1])

    def plain(self, task, rows):
        return self(task.take(rows) / 255, train=False)[0]

    def normalise(self, x, part, params, train, update=True):
        running = self.statistics[part]["bn"]
        mean, var = (x.mean(axis=0), x.var(axis=0)) if train else (running["mean"], running["var"])
        if train and update:
            running["mean"] = 0.9 * running["mean"] + 0.1 * mean
            running["var"] = 0.9 * running["var"] + 0.1 * var
        return (x - mean) / np.sqrt(var + 1e-5) * params["scale"] + params["bias"]

    def linear(self, x, head, layer=None):
        own = self.params[head][layer] if layer else self.params[head]
        return x @ own["kernel"] + own.get("bias", 0)

    def p(self, z, head="logits"):
        return softmax(self.linear(z, head))

    def project(self, z, slope=0.0):
        hidden = self.linear(z, "projection", "hidden")
        return self.linear(np.where(hidden > 0, hidden, slope * hidden), "projection", "out")

    def two_way(self, z):
        """The outlier and the inlier probability of each row and class."""
        logits = self.linear(z, "ova").reshape(len(z), 2, -1)
        return softmax(logits.swapaxes(1, 2)).transpose(2, 0, 1)

    def cosine_logits(self, z):
        return np.array([[10 * cos(row, w) for w in self.params["open"]["kernel"].T] for row in z])

    def match(self, pairs, train=True):
        """The matching probability of each (features, class)."""
        one_hot = np.eye(len(self.params["match"]["embedding"]["kernel"]))
        x = np.array([[*z, *self.linear(one_hot[k], "match", "embedding")] for z, k in pairs])
        x = self.linear(x, "match", "hidden")
        x = self.normalise(x, "match", self.params["match"]["bn"], train)
        return 1 / (1 + np.exp(-self.linear(np.maximum(x, 0), "match", "out")[:, 0]))


def numpy_of(model):
    return Numpy(model.variables["params"], model.variables["batch_stats"])


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(axis=-1, keepdims=True)


def cos(a, b):
    return a @ b / np.sqrt((a @ a) * (b @ b))
