"""Pretrained backbones from Hugging Face or a folder. Only JSON and safetensors are read."""

import json
import logging
import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import safetensors
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Float

from jaxossl.data import ImageFormat
from jaxossl.errors import InputError
from jaxossl.models.network import Model, Network, Variables
from jaxossl.models.resnet import BLOCKS_PER_STAGE, FIRST_BOTTLENECK_DEPTH, ResNet
from jaxossl.models.scaling import Standardise
from jaxossl.models.vit import VisionTransformer

DEFAULT_BACKBONE = "facebook/dinov2-small"
CONFIG, PREPROCESSING, WEIGHTS = "config.json", "preprocessor_config.json", "model.safetensors"
HUB_TIMEOUT_SECONDS = 10
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

# From transformers' and timm's parameter names to ours, applied in order.
RENAMES = (
    (r"^(vit|dinov2|resnet)\.", ""),
    (r"^embeddings\.cls_token", "class_token"),
    (r"^embeddings\.position_embeddings", "positions"),
    (r"^embeddings\.patch_embeddings\.projection", "patches"),
    (r"^layernorm", "norm"),
    (r"^encoder\.layer\.(\d+)", r"block\1"),
    (r"attention\.output\.dense", "projection"),
    (r"attention\.attention\.|mlp\.", ""),
    (r"intermediate\.dense", "fc1"),
    (r"output\.dense", "fc2"),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"layer_(scale\d)\.lambda1", r"\1"),
    (r"^embedder\.embedder", "layer.0"),
    (r"^encoder\.stages\.(\d)\.layers", lambda match: f"layer{int(match[1]) + 1}"),
    (r"layer\.(\d)\.convolution", lambda match: f"conv{int(match[1]) + 1}"),
    (r"layer\.(\d)\.normalization", lambda match: f"bn{int(match[1]) + 1}"),
    (r"shortcut\.convolution", "downsample.0"),
    (r"shortcut\.normalization", "downsample.1"),
    (r"(layer\d|downsample)\.(\d+)", r"\1_\2"),
    (r"running_", ""),
)


@dataclass(frozen=True)
class Pretrained:
    """A backbone with its weights. It takes images in `format` as (x/255 − mean)/std.

    Attributes:
        published_crop: The central share of an image that its publisher evaluates on.
    """

    backbone: nn.Module
    variables: Variables
    format: ImageFormat
    mean: Float[np.ndarray, " 3"]
    std: Float[np.ndarray, " 3"]
    published_crop: float | None = None

    def as_published(self) -> "Pretrained":
        """The same weights behind the publisher's centre crop, which the papers' protocols use."""
        backbone = self.backbone
        if isinstance(backbone, VisionTransformer):
            backbone = backbone.clone(resize_to_patches=False)
        format = ImageFormat(self.format.size, 3, self.published_crop)
        return replace(self, backbone=backbone, format=format)

    def model(self) -> Model:
        """The backbone behind its input scaling, without heads. It takes images in [0, 1]."""
        variables = {name: {"backbone": values} for name, values in self.variables.items()}
        variables["constants"] = {"scaling": {"mean": self.mean, "std": self.std}}
        return Model(Network(self.backbone, (), Standardise()), variables)


def load_pretrained(name: str | Path, image_size: int | None = None) -> Pretrained:
    """Load a DINOv2, ViT or ResNet, as transformers saves them, or one of timm's ResNets.

    Args:
        name: A folder with config.json and model.safetensors, or a name on Hugging Face.
        image_size: Side of the input in pixels; by default the one its publisher evaluates at.
    """
    try:
        config = json.loads(_find(name, CONFIG).read_bytes())
        backbone = _backbone(name, config)
        size, crop, mean, std = _preprocessing(name, config)
        mean, std = (np.broadcast_to(np.float32(values), 3).copy() for values in (mean, std))
        size = size if image_size is None else image_size
        if size < (least := getattr(backbone, "patch", 1)):
            raise InputError(f"{name} cannot see images of {size} pixels. Use at least {least}.")
        weights = safetensors.numpy.load_file(_find(name, WEIGHTS))
        variables = _convert(weights, backbone, size)
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise InputError(
            f"The files of backbone {name} are damaged or do not belong together ({error!r}). "
            "Download them again."
        ) from error
    format = ImageFormat(size, 3, pad=True, adaptive=True)
    return Pretrained(backbone, variables, format, mean, std, crop)


def _find(name: str | Path, file: str) -> Path:
    """One file of a model: from its folder, else the hub's local cache, else the hub."""
    if (folder := Path(name).expanduser()).is_dir():
        if not (folder / file).is_file():
            raise InputError(
                f"The backbone folder {name} has no {file}. It needs {CONFIG} and {WEIGHTS}; "
                "weights in other formats are not read, because loading them can run code."
            )
        return folder / file

    import huggingface_hub as hub

    try:
        if isinstance(cached := hub.try_to_load_from_cache(str(name), file), str):
            return Path(cached)
        # A download retries for minutes when the hub is out of reach; this asks once.
        hub.get_hf_file_metadata(hub.hf_hub_url(str(name), file), timeout=HUB_TIMEOUT_SECONDS)
        logging.getLogger("jaxossl").info("Downloading %s of %s from Hugging Face.", file, name)
        return Path(hub.hf_hub_download(str(name), file))
    except Exception as error:  # the hub's versions raise the errors of different HTTP libraries
        raise InputError(
            f"Backbone {name} is not a folder, and its {file} could not be fetched from Hugging "
            f"Face ({type(error).__name__}). Check the name and the connection. Without the hub, "
            f"copy the model's {CONFIG}, {PREPROCESSING} and {WEIGHTS} into a folder and pass "
            "`--backbone FOLDER`, or train from scratch with `--backbone small`."
        ) from error


def _backbone(name: str | Path, config: dict[str, Any]) -> nn.Module:
    """The module that a config.json describes."""
    family = config["architecture"] if "pretrained_cfg" in config else config["model_type"]
    variants = ("use_swiglu_ffn", "downsample_in_first_stage", "downsample_in_bottleneck")
    plain = not any(map(config.get, variants)) and config.get("num_channels", 3) == 3
    if family in ("dinov2", "vit") and plain and config["hidden_act"] == "gelu":
        width, dino = config["hidden_size"], family == "dinov2"
        return VisionTransformer(
            width=width,
            depth=config["num_hidden_layers"],
            heads=config["num_attention_heads"],
            mlp_width=int(width * config["mlp_ratio"]) if dino else config["intermediate_size"],
            patch=config["patch_size"],
            layer_scale=dino,
            epsilon=config["layer_norm_eps"],
            resize_to_patches=True,
        )
    for depth, blocks in BLOCKS_PER_STAGE.items():
        if family == f"resnet{depth}":
            return ResNet(depth)
        layout = (
            list(blocks),
            "bottleneck" if depth >= FIRST_BOTTLENECK_DEPTH else "basic",
            "relu",
        )
        found = (config.get("depths"), config.get("layer_type"), config.get("hidden_act"))
        if family == "resnet" and plain and found == layout:
            return ResNet(depth, config["embedding_size"])
    raise InputError(
        f"Backbone {name} is a kind of {family!r} that jaxossl cannot load. It loads DINOv2 "
        f"(small to large), ViT and plain ResNets: try {DEFAULT_BACKBONE}. For any other model, "
        "pass its embeddings as an .npz in place of the images."
    )


def _preprocessing(name: str | Path, config: dict[str, Any]) -> tuple[int, float, Any, Any]:
    """The input size, the central share of the image that is kept, the mean and the std."""
    if timm := config.get("pretrained_cfg"):
        return timm["input_size"][-1], timm["crop_pct"], timm["mean"], timm["std"]

    folder, is_vit = Path(name).expanduser(), config["model_type"] == "vit"
    usual = (0.5, 0.5) if is_vit else (IMAGENET_MEAN, IMAGENET_STD)
    if folder.is_dir() and not (folder / PREPROCESSING).exists():
        size, crop = (config["image_size"], 1.0) if is_vit else (224, 0.875)
        return size, crop, usual[0], usual[1]

    settings = json.loads(_find(name, PREPROCESSING).read_bytes())
    size, crop = _side(settings.get("size") or 224), settings.get("crop_pct") or 1.0
    if settings.get("do_center_crop"):
        size, crop = _side(settings["crop_size"]), min(1.0, _side(settings["crop_size"]) / size)
    # transformers computes (pixel * factor - mean) / std, from pixels of 0 to 255.
    factor = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
    mean, std = 0, 1
    if settings.get("do_normalize", True):
        mean, std = settings.get("image_mean", usual[0]), settings.get("image_std", usual[1])
    if settings.get("do_flip_channel_order"):
        raise InputError(f"Backbone {name} takes BGR images. Pass its embeddings as an .npz.")
    offset = 1 if settings.get("rescale_offset") and settings.get("do_rescale", True) else 0
    return size, crop, np.add(mean, offset) / (255 * factor), np.divide(std, 255 * factor)


def _side(size: int | dict[str, int]) -> int:
    return size if isinstance(size, int) else size.get("shortest_edge") or size["height"]


def _convert(weights: dict[str, np.ndarray], backbone: nn.Module, size: int) -> Variables:
    """Fill every variable of `backbone` from PyTorch's weights. A classifier is left behind."""
    renamed = {}
    for key, value in weights.items():
        for pattern, replacement in RENAMES:
            key = re.sub(pattern, replacement, key)
        renamed[key] = value

    images = jax.ShapeDtypeStruct((1, size, size, 3), np.float32)
    shapes = flatten_dict(jax.eval_shape(backbone.init, jax.random.key(0), images))
    variables = {}
    for path, expected in shapes.items():
        _, *modules, leaf = path
        key = ".".join([*modules, "weight" if leaf in ("kernel", "scale") else leaf])
        value = renamed.pop(key).astype(np.float32)
        if leaf == "kernel":
            value = value.transpose(2, 3, 1, 0) if value.ndim == 4 else value.T
        if leaf == "positions":
            value = _resize_positions(value[0], math.isqrt(expected.shape[0] - 1))
        variables[path] = np.ascontiguousarray(value.reshape(expected.shape))
    if unused := [
        key for key in renamed if key.startswith(("block", "layer")) and "num_" not in key
    ]:
        raise ValueError(f"{CONFIG} has no place for {unused[0]}")
    return unflatten_dict(variables)


def _resize_positions(positions: Float[np.ndarray, "tokens width"], side: int) -> np.ndarray:
    """Interpolate the patches' positions to a grid of `side`, with PyTorch's bicubic kernel."""
    old, width = math.isqrt(len(positions) - 1), positions.shape[1]
    grid: Any = positions[1:].reshape(old, old, width)
    if side != old:
        grid = jax.image.resize(grid, (side, side, width), "cubic-pytorch", antialias=False)
    return np.concatenate([positions[:1], grid.reshape(-1, width)])
