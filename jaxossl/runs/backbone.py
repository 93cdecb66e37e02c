"""Chooses a run's backbone from the listing of its images, before any of them is decoded."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from jaxossl import catalog, runtime
from jaxossl.data import ImageFormat, Split
from jaxossl.data.source import concatenate
from jaxossl.errors import InputError
from jaxossl.models.backbones import is_pretrained
from jaxossl.models.pretrained import DEFAULT_BACKBONE
from jaxossl.runs.config import Config

EMBEDDINGS = "embeddings"  # stands for the backbone of a run on the user's own embeddings
PHOTO_SIDE = 96  # larger images are photos
SMALLEST_SIDE, LARGEST_SIDE = 8, 1024


@dataclass(frozen=True)
class Backbone:
    """A run's choice of backbone.

    Attributes:
        frozen: Whether the run learns from fixed features and trains no network.
        image_size: None leaves it to a pretrained backbone, which has a size of its own.
    """

    name: str
    kind: Literal["untrained", "pretrained", "absent"]
    frozen: bool
    image_size: int | None


def choose_backbone(config: Config, split: Split) -> Backbone:
    can_freeze = catalog.has_frozen_form(type(config.build_method()))
    if split.labeled.embedding_width is not None:
        if not can_freeze or config.backbone not in (None, EMBEDDINGS) or config.frozen is False:
            raise InputError(
                "Embeddings need no backbone, and suit only the methods "
                f"{' and '.join(catalog.frozen_methods())}. "
                "Leave out --backbone and --method, or give images."
            )
        return Backbone(EMBEDDINGS, "absent", True, config.image_size)

    size = config.image_size or (config.protocol.image_size if config.protocol else None)
    check_image_size(size)
    side = size or native_format(split).size
    name, frozen = config.backbone, config.frozen
    if name is None and (frozen or (side > PHOTO_SIDE and can_freeze)):
        name, frozen = DEFAULT_BACKBONE, frozen is not False
    name = name or ("small" if runtime.on_cpu() or side <= 16 else "wrn-28-2")
    pretrained = config.own_backbone is None and is_pretrained(name)
    if not pretrained:
        size = size or int(np.clip(side, SMALLEST_SIDE, 64 if runtime.on_cpu() else PHOTO_SIDE))
    elif frozen is None:
        asks_to_train = config.steps or config.images
        frozen = can_freeze and runtime.on_cpu() and not asks_to_train
    if frozen and not (can_freeze and pretrained):
        raise InputError(
            "frozen=true needs a pretrained backbone and the method "
            f"{' or '.join(catalog.frozen_methods())}, not {name} and {config.method}. "
            "Change them, or leave out frozen."
        )
    return Backbone(name, "pretrained" if pretrained else "untrained", bool(frozen), size)


def check_image_size(size: int | None) -> None:
    if size is not None and size not in range(SMALLEST_SIDE, LARGEST_SIDE + 1):
        raise InputError(f"image_size is {size!r}. Give {SMALLEST_SIDE} to {LARGEST_SIDE}.")


def native_format(split: Split) -> ImageFormat:
    """The labeled images' size, in colour if they or the pool's are."""
    labeled = split.labeled.native_format()
    both = concatenate([split.labeled, split.pool]).native_format()
    return replace(labeled, channels=max(labeled.channels, both.channels))
