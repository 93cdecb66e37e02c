"""`jaxossl import`: from a PyTorch checkpoint to a run folder."""

import logging
import math
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import flax.linen as nn
import numpy as np

from jaxossl import storage
from jaxossl.data import ImageFormat, open_source
from jaxossl.data.labels import clean_name
from jaxossl.data.levels import EIGHT_BITS
from jaxossl.errors import InputError
from jaxossl.exchange import calibration
from jaxossl.exchange.checkpoints import Checkpoint, read_checkpoint
from jaxossl.exchange.code_bases import TEACHER, CodeBase, Layout, code_base, layout_of, size_of
from jaxossl.exchange.names import DISCARDED, Weights, from_torch
from jaxossl.exchange.state_dict import WHITENING
from jaxossl.methods.wad import teacher
from jaxossl.models import whitening
from jaxossl.models.network import Model, Network
from jaxossl.models.scaling import Standardise
from jaxossl.models.wideresnet import SLOPE
from jaxossl.predictor import Predictor
from jaxossl.runs import folder as run_folder
from jaxossl.runs.backbone import LARGEST_SIDE, SMALLEST_SIDE
from jaxossl.runs.models import load_predictor, save_predictor

log = logging.getLogger("jaxossl")
SIDE = 32
BACKBONE_KEYS = ("conv1.", "bn1.", "block", "layer")


def import_checkpoint(
    path: str | Path,
    variant: str,
    out: str | Path,
    *,
    entry: str | None = None,
    slope: float | None = None,
    classes: Sequence[str] | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    whiten: Any = None,
    image_size: int | None = None,
    labeled: Any = None,
) -> Predictor:
    """Write the run folder `out`, and return its model. docs/pytorch.md explains the options."""
    path, out = Path(path), Path(out)
    code_base(variant, {})
    if not path.is_file():
        raise InputError(f"There is no file {path}. Give a .safetensors or .pth checkpoint.")
    run_folder.check_new(out)
    checkpoint = read_checkpoint(path, entry)
    base, about = code_base(variant, checkpoint.weights), checkpoint.about
    size = about.get("size", SIDE) if image_size is None else image_size
    if not SMALLEST_SIDE <= size <= LARGEST_SIDE:
        raise InputError(f"--image-size is {size}. Give {SMALLEST_SIDE} to {LARGEST_SIDE}.")
    if slope is not None and (base.variant == TEACHER or not 0 <= slope < 1):
        raise InputError(
            f"--slope is {slope:g}. For a WideResNet, give 0 (plain ReLUs) or more, and less than "
            "1. For a teacher, leave it out."
        )
    try:
        layout, channels, variables = _read_network(checkpoint, base.variant, size, slope)
    except InputError as error:
        raise InputError(f"{path}: {error} {_remedy(checkpoint, base.variant)}") from error

    format = _format(about, size, channels)
    scaling, constants = _scaling(checkpoint, base, format, mean, std, whiten)
    network = Network(layout.backbone, tuple(layout.heads.items()), scaling)
    model = Model(network, {**variables, "constants": {"scaling": constants}})
    if classes is not None and not layout.classes:
        raise InputError("A teacher takes its classes from --labeled. Leave out --classes.")
    names = about.get("classes") if classes is None else classes
    source = None if labeled is None else calibration.open_labeled(labeled)
    predictor = Predictor(
        model=model,
        detector=layout.detector,
        classes=_class_names(names, layout.classes, calibration.classes_of(source)),
        input_shape=format.shape,
        format=format,
        mirror=bool(about.get("mirror")),
        cutoff=calibration.uncalibrated(layout),
    )
    if source is not None:
        calibrate = calibration.calibrated if layout.classes else calibration.with_anchors
        predictor = calibrate(predictor, source)

    with run_folder.claim(out):
        run_folder.check_new(out)
        run_folder.write_record(
            out,
            {"backbone": layout.name, "image_size": size},
            imported={"checkpoint": str(path), "entry": checkpoint.entry, "variant": base.variant},
            classes=list(predictor.classes),
            score=type(predictor.detector).__name__,
            cutoff=predictor.cutoff.source,
        )
        if base.variant == TEACHER:
            storage.save(teacher.as_file(model, format.shape), out / teacher.FILE)
        save_predictor(predictor, out)
    where = f" from the entry {checkpoint.entry}" if checkpoint.entry else ""
    log.info(f"Imported {layout.name}{where}, with {len(predictor.classes)} classes.")
    return load_predictor(out)


def _format(about: dict[str, Any], size: int, channels: int) -> ImageFormat:
    """As `jaxossl export` recorded it. The code bases train on 8-bit images."""
    if "size" not in about:
        return ImageFormat(size, channels, adaptive=True, levels=EIGHT_BITS)
    recorded = {key.name: about[key.name] for key in fields(ImageFormat) if key.name in about}
    recorded |= {"size": size, "channels": channels}
    if recorded.get("levels"):  # JSON has no tuples
        recorded["levels"] = tuple(recorded["levels"])
    return ImageFormat(**recorded)


def _read_network(
    checkpoint: Checkpoint, variant: str, size: int, slope: float | None
) -> tuple[Layout, int, dict[str, Any]]:
    weights = checkpoint.weights
    if (written := checkpoint.about.get("variant", variant)) != variant:
        raise InputError(f"It was exported from variant {written}, not {variant}.")
    slope = checkpoint.about.get("slope") if slope is None else float(slope)
    layout = layout_of(variant, weights, SLOPE if slope is None else slope)
    channels = size_of(weights, "conv1.weight", axis=1)
    if variant != TEACHER and layout.classes < 2:
        raise InputError("Its classifier has fewer than two classes.")
    if channels not in (1, 3):
        raise InputError(f"conv1.weight reads {channels} channels, but images have 1 or 3.")
    network = Network(layout.backbone, tuple(layout.heads.items()))
    shape = size, size, channels
    variables, unused = from_torch(weights, network, shape, layout.renames, layout.name)
    unused = [key for key in unused if not key.startswith((*DISCARDED, WHITENING))]
    if extra := [key for key in unused if key.startswith(BACKBONE_KEYS)]:
        raise InputError(f"{layout.name} has no place for the key {extra[0]}.")
    if unused:
        log.info("Not used: %s.", ", ".join(dict.fromkeys(key.split(".")[0] for key in unused)))
    if variant in ("A", "D") and "variant" not in checkpoint.about:
        _warn_of_look_alikes(checkpoint, variant, slope)
    return layout, channels, variables


def _warn_of_look_alikes(checkpoint: Checkpoint, variant: str, slope: float | None) -> None:
    """A, D and the original network have the same keys and shapes, but are different functions."""
    likely = _likely_variants(checkpoint)[0]
    is_no_known_code_base = likely == "D" and _has_stock_batch_norm(checkpoint.weights)
    if variant != likely:
        log.warning(
            f"Going by its BatchNorm layers, this is not variant {variant} but {likely}. They have "
            "the same keys but compute different functions, so check the accuracy."
        )
    if is_no_known_code_base and slope is None:
        log.warning(
            "These weights do not come from DS3L's or WAD's network, and no file records the "
            f"activation. This import assumes LeakyReLU({SLOPE}). If the network has plain ReLUs, "
            "as the original WideResNet does, import it with --variant D --slope 0."
        )


def _likely_variants(checkpoint: Checkpoint) -> list[str]:
    weights = checkpoint.weights
    if "variant" in checkpoint.about:
        return [checkpoint.about["variant"]]
    if "layer1.0.conv1.weight" in weights:
        return [TEACHER]
    if "conv1.bias" in weights:
        return ["C" if "block1.layer.0.conv1.bias" in weights else "B"]
    # A never reads these layers, so training leaves their biases at 0.
    is_unread = not any(weights.get(f"{name}.bias", np.zeros(1)).any() for name in DISCARDED)
    return ["A", "D"] if is_unread and _has_stock_batch_norm(weights) else ["D", "A"]


def _has_stock_batch_norm(weights: Weights) -> bool:
    """DS3L and WAD have their own, without PyTorch's counter."""
    return "bn1.num_batches_tracked" in weights


def _remedy(checkpoint: Checkpoint, variant: str) -> str:
    if variant in (likely := _likely_variants(checkpoint)):
        return "Give a whole checkpoint of one of the networks in docs/pytorch.md."
    return f"Its keys suggest --variant {' or '.join(likely)}."


def _scaling(
    checkpoint: Checkpoint, base: CodeBase, format: ImageFormat, mean: Any, std: Any, whiten: Any
) -> tuple[nn.Module, dict[str, np.ndarray]]:
    """By the options, else as `jaxossl export` recorded it, else as the code base does it."""
    weights, values = checkpoint.weights, math.prod(format.shape)
    standardised = mean is not None or std is not None
    if whiten is not None:
        if standardised or values > whitening.MOST_VALUES:
            raise InputError(
                f"--whiten replaces --mean and --std, and suits at most {whitening.MOST_VALUES:,} "
                "values an image. Leave it out, or them."
            )
        images = calibration.readable(open_source(whiten, labeled=False), format).images
        return whitening.Whiten(), whitening.Whiten().fit(images)
    if f"{WHITENING}matrix" in weights and not standardised:
        if weights[f"{WHITENING}matrix"].shape != (values, values):
            raise InputError(f"{WHITENING}matrix is for another size. Leave out --image-size.")
        return whitening.Whiten(), {name: weights[WHITENING + name] for name in ("mean", "matrix")}

    constants = {}
    for name, given, usual in (("mean", mean, base.mean), ("std", std, base.std)):
        numbers = np.array(checkpoint.about.get(name, usual) if given is None else given, "float32")
        least = 0 if name == "std" else -np.inf
        if numbers.size not in (1, format.channels) or not all((least < numbers) & (numbers <= 1)):
            raise InputError(
                f"--{name} is {_listed(numbers)}, for {format.channels} channels. Give one number, "
                "or one a channel, for pixels from 0 to 1. A deviation is above 0."
            )
        constants[name] = np.resize(numbers, format.channels)
    log.info(f"Input scaling: mean {_listed(constants['mean'])}, std {_listed(constants['std'])}.")
    if base.variant == "D" and not standardised and "mean" not in checkpoint.about:
        log.warning(
            "WAD and DS3L whiten CIFAR-10. For their models, give --whiten TRAINING_IMAGES."
        )
    return Standardise(), constants


def _listed(numbers: np.ndarray) -> str:
    return ",".join(f"{number:.4g}" for number in numbers)


def _class_names(given: Sequence[str] | None, count: int, labeled: list[str]) -> tuple[str, ...]:
    """By default the outputs' numbers, or the labeled classes if those are as many."""
    if not count:
        return ()
    if given is None and len(labeled) == count:
        log.info("Taking the outputs for the classes %s, in this order.", ", ".join(labeled))
        return tuple(labeled)
    names = tuple(clean_name(str(name)) for name in (range(count) if given is None else given))
    if not len(names) == len(set(names) - {""}) == count:
        raise InputError(
            f"The network has {count} classes, but --classes is {','.join(names)!r}. "
            f"Give {count} different names, in the order of its outputs."
        )
    return names
