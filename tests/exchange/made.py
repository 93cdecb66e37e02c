"""Run folders with random weights, made without training."""

import jax
import numpy as np

from jaxossl.calibration.cutoff import Cutoff
from jaxossl.data import ImageFormat
from jaxossl.models.heads import Linear
from jaxossl.models.network import Model, Network
from jaxossl.models.scaling import Standardise
from jaxossl.predictor import Predictor
from jaxossl.runs.folder import write_record
from jaxossl.runs.models import save_predictor
from jaxossl.scores.detectors import Softmax

CLASSES = ("cat", "dog", "émeu")
TINY = ImageFormat(8, 3)


def random_variables(network, shape, seed=0):
    """No bias, scale or statistic is at its initial value, so one that is misplaced shows."""
    rng = np.random.default_rng(seed)

    def fill(path, leaf):
        if path[-1].key in ("var", "std", "scale"):
            return rng.uniform(0.5, 1.5, leaf.shape).astype(np.float32)
        spread = np.prod(leaf.shape[:-1]) ** -0.5 if leaf.ndim > 1 else 0.2
        return rng.normal(0, spread, leaf.shape).astype(np.float32)

    shapes = jax.eval_shape(network.init, jax.random.key(0), np.zeros((1, *shape), np.float32))
    return jax.tree.map_with_path(fill, shapes)


def predictor(backbone, format=TINY, detector=None, head=None, mirror=False):
    network = Network(backbone, (("logits", head or Linear(len(CLASSES))),), Standardise())
    model = Model(network, random_variables(network, format.shape))
    cutoff = Cutoff(0.0, "a test")
    return Predictor(model, detector or Softmax(), CLASSES, format.shape, format, mirror, cutoff)


def run_folder(folder, model):
    folder.mkdir()
    write_record(folder, {})
    save_predictor(model, folder)
    return folder


def pixels(count, format=TINY, seed=0):
    return np.random.default_rng(seed).integers(256, size=(count, *format.shape), dtype=np.uint8)
