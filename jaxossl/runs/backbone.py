"""Chooses a run's backbone from its settings and, where they leave it open, from its images."""

import logging
import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from jaxossl import catalog, runtime
from jaxossl.data import Split
from jaxossl.errors import InputError
from jaxossl.models.backbones import is_pretrained
from jaxossl.models.pretrained import DEFAULT_BACKBONE, Pretrained
from jaxossl.runs import trial
from jaxossl.runs.config import Config

log = logging.getLogger("jaxossl")
EMBEDDINGS = "embeddings"  # stands for the backbone of a run on the user's own embeddings
PHOTO_SIDE = 96  # larger images are photos
# The default backbone's sizes for the others. The larger is more accurate and takes twice as long.
QUICK_SIZE, ACCURATE_SIZE = 98, 140
CPU_IMAGES_A_MINUTE = 3000  # that one core embeds at the quick size
EMBEDDING_MINUTES = 4  # about as long as training from scratch takes
# With small images, these ask for a network. Fixed features would ignore them.
NETWORK_KEYS = ("steps", "images", "batch_scale", "optimizer", "mirror", "turns")
SMALLEST_SIDE, LARGEST_SIDE = 8, 1024


@dataclass(frozen=True)
class Backbone:
    """A run's choice of backbone.

    Attributes:
        frozen: Whether the run learns from fixed features and trains no network.
        image_size: None leaves it to a pretrained backbone, which has a size of its own.
        notes: Sentences for the user, on what the run chose by evidence, or had to do without.
    """

    name: str
    kind: Literal["untrained", "pretrained", "absent"]
    frozen: bool
    image_size: int | None
    notes: tuple[str, ...] = ()


def choose_backbone(config: Config, split: Split) -> Backbone:
    """Every host must make the same call, and all get the same choice."""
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
    side = size or split.native_format().size
    name, frozen = config.backbone, config.frozen
    if can_freeze and all(given is None for given in (name, frozen, size, config.protocol)):
        return _by_evidence(config, split, side)
    if name is None and (frozen or (side > PHOTO_SIDE and can_freeze)):
        name, frozen = DEFAULT_BACKBONE, frozen is not False
    name = name or _untrained(side).name
    pretrained = config.own_backbone is None and is_pretrained(name)
    if not pretrained:
        size = size or _untrained(side).image_size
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


def _untrained(side: int) -> Backbone:
    name = "small" if runtime.on_cpu() or side <= 16 else "wrn-28-2"
    size = int(np.clip(side, SMALLEST_SIDE, 64 if runtime.on_cpu() else PHOTO_SIDE))
    return Backbone(name, "untrained", False, size)


def _by_evidence(config: Config, split: Split, side: int) -> Backbone:
    """The default backbone, frozen, or a new network: whichever promises the higher accuracy."""
    scratch, frozen = _untrained(side), Backbone(DEFAULT_BACKBONE, "pretrained", True, None)
    if side > PHOTO_SIDE:  # no fallback here, as a new network would see too little of a photo
        return _better(frozen, scratch, split, trial.load_on_every_host(None))

    given = [key for key in NETWORK_KEYS if getattr(config, key) is not None]
    if given := given + list(config.settings):
        log.info(f"Training from scratch, as {given[0]} is given. No frozen backbone is tried.")
        return scratch
    count = len(split.labeled) + len(split.pool)
    minutes = count / CPU_IMAGES_A_MINUTE if runtime.on_cpu() else 0
    if config.minutes and minutes > config.minutes:
        return _untried(scratch, f"To try it, give --minutes {math.ceil(minutes)} or more.")
    try:
        pretrained = trial.load_on_every_host(QUICK_SIZE)
    except InputError as error:
        cause = str(error).partition(". ")[0]
        return _untried(scratch, f"{cause}. Once it can be downloaded, start a new run.")
    size = ACCURATE_SIZE if 2 * minutes <= (config.minutes or EMBEDDING_MINUTES) else QUICK_SIZE
    return _better(replace(frozen, image_size=size), scratch, split, pretrained)


def _better(frozen: Backbone, scratch: Backbone, split: Split, pretrained: Pretrained) -> Backbone:
    evidence, sampled_share = trial.gather_evidence(split, pretrained)
    if evidence.favours_frozen(sampled_share):
        chosen, what, other = frozen, f"a frozen {frozen.name}", f"--backbone {scratch.name}"
    else:
        chosen, what, other = scratch, "to train from scratch", "--set frozen=true"
    note = f"Chose {what}. {trial.describe(evidence)} For the other route, give {other}."
    log.info(note)
    return replace(chosen, notes=(note,))


def _untried(scratch: Backbone, reason: str) -> Backbone:
    note = (
        f"This run trains from scratch and misses a frozen {DEFAULT_BACKBONE}, which is often far "
        f"more accurate on photos. {reason}"
    )
    log.warning(note)
    return replace(scratch, notes=(note,))


def check_image_size(size: int | None) -> None:
    if size is not None and size not in range(SMALLEST_SIDE, LARGEST_SIDE + 1):
        raise InputError(f"image_size is {size!r}. Give {SMALLEST_SIDE} to {LARGEST_SIDE}.")
