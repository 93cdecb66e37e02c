"""A run's data, decoded or embedded for its backbone."""

import hashlib
import logging
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import flax.linen as nn
import numpy as np

from jaxossl.data import ImageFormat, ImageSet, Source, Split
from jaxossl.data.depth import with_levels
from jaxossl.data.labels import class_numbers
from jaxossl.errors import InputError
from jaxossl.evaluation.scored import Scored
from jaxossl.frozen.embedding import embed_source
from jaxossl.models.backbones import build_backbone
from jaxossl.models.pretrained import Pretrained, load_pretrained
from jaxossl.runs.backbone import Backbone, choose_backbone
from jaxossl.runs.config import Config

log = logging.getLogger("jaxossl")


@dataclass(frozen=True, kw_only=True, eq=False)
class Inputs:
    """In a frozen run the three sets hold embeddings. `pool.labels` is None.

    Attributes:
        module, format: The backbone and its input. Both are None for the user's own embeddings.
    """

    split: Split
    backbone: Backbone
    module: nn.Module | None
    format: ImageFormat | None
    pretrained: Pretrained | None
    labeled: ImageSet
    pool: ImageSet
    test: ImageSet | None

    @cached_property
    def labels(self) -> np.ndarray:
        assert self.labeled.labels is not None
        return class_numbers(self.labeled.labels, self.split.classes)

    @property
    def declared_unknown(self) -> np.ndarray:
        return self.split.declared_unknown[self.pool.kept]

    @cached_property
    def digests(self) -> dict[str, str | None]:
        """A hash of each part of the split, which does not depend on where it is stored."""
        parts = {"labeled": self.labeled, "pool": self.pool, "test": self.test}
        digests = {name: None if part is None else part.digest() for name, part in parts.items()}
        # Features vary in rounding from host to host, so their files are hashed instead.
        if self.backbone.frozen and self.pretrained:
            sources = self.split.labeled, self.split.pool, self.split.test
            digests = {name: file_digest(s) for name, s in zip(parts, sources, strict=True)}
        return digests | {"declared unknown": _hash(np.flatnonzero(self.declared_unknown).tolist())}

    def describe(self) -> str:
        test = "" if self.test is None else f" and {len(self.test):,} to test on"
        count = len(self.pool.skipped) + (0 if self.test is None else len(self.test.skipped))
        skipped = f" Skipping {count:,} that cannot be read." if count else ""
        return (
            f"{len(self.labeled):,} labeled images in {len(self.split.classes)} classes, "
            f"{len(self.pool):,} unlabeled{test}.{skipped}"
        )

    def with_pool_truth(self, pool: Scored) -> Scored:
        """The one place where the pool meets its hidden labels, after all learning is over."""
        truth = self.split.pool_truth
        labels = None if truth is None else truth[self.pool.kept]
        return replace(pool, images=replace(self.pool, labels=labels))


def load_inputs(
    config: Config, split: Split, adaptive: bool = True, stretch: bool = True
) -> Inputs:
    """The backbone comes first, so that a wrong one is refused before any image is decoded.

    Args:
        adaptive: False reads pixels as a protocol does, for a run that was begun that way.
        stretch: As in `with_levels`.
    """
    backbone, adaptive = choose_backbone(config, split), adaptive and config.protocol is None
    module, pretrained, format = None, None, None
    if backbone.kind == "pretrained":
        if backbone.frozen:
            log.info("Photos: embedding each once with %s, which stays frozen.", backbone.name)
        pretrained = load_pretrained(backbone.name, backbone.image_size)
        if adaptive:
            format = with_levels(pretrained.format, split.labeled, split.pool, stretch)
            pretrained = replace(pretrained, format=format)
        else:
            pretrained = pretrained.as_published()
        module, format = pretrained.backbone, pretrained.format
    elif backbone.kind == "untrained":
        assert backbone.image_size is not None
        own = config.own_backbone
        module = build_backbone(backbone.name) if own is None else own
        format = ImageFormat(backbone.image_size, split.native_format().channels)
        format = with_levels(format, split.labeled, split.pool, stretch) if adaptive else format

    def load(source: Source) -> ImageSet:
        if backbone.frozen and pretrained:
            return embed_source(source, pretrained)
        return source.load(format)

    labeled = load(split.labeled)
    if labeled.skipped:
        damaged = labeled.first_skipped()
        raise InputError(f"Cannot read the labeled image {damaged}. Repair or remove it.")
    test = None if split.test is None else load(split.test)
    return Inputs(
        split=split,
        backbone=backbone,
        module=module,
        format=format,
        pretrained=pretrained,
        labeled=labeled,
        pool=load(split.pool),
        test=test,
    )


def file_digest(source: Source | None) -> str | None:
    if source is None:
        return None
    return _hash(
        [list(source.content_keys()), None if source.labels is None else source.labels.tolist()]
    )


def _hash(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()
