"""What training ends in. Predicting, evaluating, analysing and exporting use this alone."""

import itertools
import logging
import math
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float

from jaxossl import hosts, runtime
from jaxossl.calibration.blank import BlankFeatures, BlankFilter
from jaxossl.calibration.cutoff import Cutoff
from jaxossl.calibration.tables import Calibration, check_keep
from jaxossl.data import ImageFormat, ImageSet, Source, open_source, open_test
from jaxossl.data.source import kind_of
from jaxossl.errors import InputError
from jaxossl.evaluation.metrics import measure
from jaxossl.evaluation.scored import Scored
from jaxossl.models.network import Model, Outputs
from jaxossl.models.resizing import can_resize, resized
from jaxossl.models.tiles import map_batches
from jaxossl.scores.detectors import Detector, passes_of
from jaxossl.storage import storable

log = logging.getLogger("jaxossl")
Images = Float[Array, "... height width channels"]


@storable
@dataclass(frozen=True, eq=False, repr=False)
class Predictor:
    """A classifier of the known classes and a detector of unknown images.

    Attributes:
        classes: The names of the known classes, in the order of the logits.
        input_shape: Of one input: (size, size, channels), or (width,) for embeddings.
        format: How files and arrays are brought to that shape; None for embeddings.
        mirror: Whether `predict` averages the outputs for an image and its horizontal flip.
        calibration: Gives other cutoffs and `p_correct`. None in models of 0.2.0, and in those
            imported without labeled images.
        blank_filter: Flags blank and noise images, whatever their score.
    """

    model: Model
    detector: Detector
    classes: tuple[str, ...]
    input_shape: tuple[int, ...]
    format: ImageFormat | None
    mirror: bool
    cutoff: Cutoff
    calibration: Calibration | None = None
    blank_filter: BlankFilter | BlankFeatures | None = None

    def __repr__(self) -> str:
        return f"{type(self).__name__}(classes={self.classes}, input_shape={self.input_shape})"

    def logits(self, images: Images) -> Float[Array, "... classes"]:
        """A pure function of images in [0, 1]: one view, in full precision.

        Square images of another size than `input_shape` are resized, differentiably.
        """
        return self._output("logits", images)

    def features(self, images: Images) -> Float[Array, "... width"]:
        """Like `logits`, for the vector that the heads read."""
        return self._output("features", images)

    def keeping(self, keep: float | None) -> Self:
        """The same model, with the cutoff that aims to keep the share `keep` of known images.

        Nothing is fitted again. None leaves the cutoff as it is.
        """
        if keep is None:
            return self
        check_keep(keep)
        if self.calibration is None:
            raise InputError(
                "This model has one cutoff only, so keep cannot move it. Train it again with this "
                "version of jaxossl, or import it with --labeled IMAGES."
            )
        return replace(self, cutoff=self.calibration.cutoff(keep))

    def predict(
        self, images: Any, *, keep: float | None = None, together: bool = False
    ) -> dict[str, np.ndarray]:
        """The columns path, label, confidence, unknown_score, is_unknown and p_correct.

        There is one row for each image. One that cannot be read keeps its row, with a warning: its
        label is empty, its numbers are NaN, and `is_unknown` is true.

        Args:
            images: A path as on the command line, an array, or a list of these.
            keep: The share of known images that `is_unknown` should keep; by default 0.95.
            together: Every host of the job makes the same call, and they share the work.
                Otherwise this host's devices do it all.
        """
        model, source = self.keeping(keep), open_source(images, labeled=False, keep_missing=True)
        scored = model._score_source(source, together)
        columns = {name: scored.for_every_input(cells) for name, cells in scored.columns().items()}
        return columns | {"path": np.array(source.paths, str)}

    def predict_proba(self, images: Any) -> Float[np.ndarray, "images classes"]:
        """The softmax over `classes`, with one row for each image, in order.

        Each row sums to 1, also for an unknown image: `predict` tells those apart. The row of an
        image that cannot be read is NaN, with a warning.
        """
        source = open_source(images, labeled=False, keep_missing=True)
        scored = self._score_source(source, together=False)
        return scored.for_every_input(scored.probabilities)

    def evaluate(
        self, test: Any, *, keep: float | None = None, together: bool = False
    ) -> dict[str, Any]:
        """Measure the model on labeled images. Classes that it was not trained on are unknown.

        Args:
            test: A path as on the command line, or `(images, labels)` arrays.
            keep: As in `predict`.
            together: Likewise.

        Returns:
            `accuracy`, `auroc`, `fpr95` and the other measures under `test` in metrics.json.
            What cannot be computed is None. `notes` tells of test images that were trained on.
        """
        model, source = self.keeping(keep), open_test(test, self.classes)
        scored = model._score_source(source, together)
        notes = self._notes_on_test(source, _not_empty(scored.images))
        for note in notes:
            log.warning(note)
        return measure(scored) | {"notes": notes}

    def read(self, source: Source) -> ImageSet:
        """Decode `source` as the training images were."""
        return _not_empty(_warn_of_damage(self._decode(source)))

    def score(self, images: ImageSet, mesh: Mesh | None = None) -> Scored:
        """On the devices of `mesh`, by default those of all hosts."""
        return self._scored(images, self._arrays(images, mesh))

    def score_together(self, source: Source) -> Scored:
        """Each host of the job reads and scores a share of `source`, and all get every score."""
        hosts.connect()
        if jax.process_count() == 1:
            return self.score(_warn_of_damage(self._decode(source)))
        hosts.check_same(source.content_keys())
        rows = np.array_split(np.arange(len(source)), jax.process_count())[jax.process_index()]

        def score_share() -> tuple[Any, ...]:
            part = self._decode(source.select(rows))
            return (rows[part.kept], self._arrays(part, hosts.own_mesh())), part.skipped

        shares, skips = zip(*hosts.from_each(score_share), strict=True)
        kept, arrays = jax.tree.map(lambda *parts: np.concatenate(parts), *shares)
        read, skipped = source.select(kept), list(itertools.chain(*skips))
        # No host has all the pixels, so the features stand in for them.
        images = ImageSet(arrays["features"], read.paths, read.labels, skipped, read.files, kept)
        return self._scored(_warn_of_damage(images), arrays)

    def _score_source(self, source: Source, together: bool) -> Scored:
        if together:
            return self.score_together(source)
        return self.score(_warn_of_damage(self._decode(source)), hosts.own_mesh())

    def _notes_on_test(self, source: Source, images: ImageSet) -> list[str]:
        """A bare model does not know what it was trained on."""
        return []

    def _decode(self, source: Source) -> ImageSet:
        width = None if self.format else self.input_shape[0]
        if len(source) and source.embedding_width != width:
            given = kind_of(source.embedding_width)
            raise InputError(f"This model takes {kind_of(width)}, but was given {given}.")
        return source.load(self.format)

    def _arrays(self, images: ImageSet, mesh: Mesh | None) -> dict[str, np.ndarray]:
        runtime.warn_of_old_gpu()
        # An empty set is scored as one blank image, cut off again, to get the arrays' shapes.
        pixels = images.images if len(images) else np.zeros((1, *self.input_shape), np.float32)
        parts = self.model, self.detector, self.blank_filter
        arguments = pixels.__getitem__, np.arange(len(pixels)), *parts
        passes = passes_of(self.detector)
        arrays = map_batches(_infer_batch, *arguments, passes=passes, mesh=mesh, mirror=self.mirror)
        return {name: array[: len(images)] for name, array in arrays.items()}

    def _scored(self, images: ImageSet, arrays: dict[str, np.ndarray]) -> Scored:
        return Scored(
            images=images,
            classes=self.classes,
            threshold=self.cutoff.threshold,
            calibration=self.calibration,
            **arrays,
        )

    def _output(self, name: str, images: Any) -> Array:
        images = jnp.asarray(images)
        # The run may have chosen another size than the images' own.
        if self.format and images.dtype.kind == "f" and can_resize(images.shape, self.format):
            images = resized(images, self.format)
        leading = images.shape[: images.ndim - len(self.input_shape)]
        if images.shape[len(leading) :] != self.input_shape or images.dtype.kind != "f":
            raise InputError(
                f"{name} takes floats in [0, 1] of shape (..., {str(self.input_shape)[1:-1]}), "
                f"not {images.dtype} of shape {images.shape}. `predict` takes files and any size."
            )
        output = _one_view(self.model, images.reshape(math.prod(leading), *self.input_shape))[name]
        return output.reshape(*leading, output.shape[-1])


def _not_empty(images: ImageSet) -> ImageSet:
    if not len(images):
        cause = f": {images.first_skipped()}" if images.skipped else ""
        raise InputError(f"There is no readable image to score{cause}.")
    return images


def _warn_of_damage(images: ImageSet) -> ImageSet:
    if images.skipped:
        log.warning(f"Cannot read {images.first_skipped()}, so there is no result for it.")
    return images


def infer(
    model: Model,
    detector: Detector,
    blank_filter: BlankFilter | BlankFeatures | None,
    images: Array,
    mirror: bool,
) -> Outputs:
    """What a `Scored` holds of a batch, in full float32 on any device."""
    with jax.default_matmul_precision("highest"):
        outputs = model.averaged(images, mirror)
        score = detector(model, images, outputs)
        is_blank = jnp.zeros(score.shape, bool)
        if blank_filter is not None:
            is_blank = blank_filter(images, outputs["features"])
    return {
        "logits": outputs["logits"],
        "features": outputs["features"],
        "unknown_score": score,
        "is_blank": is_blank,
    }


def _infer_batch(images: Array, _: Array, *parts: Any, mirror: bool) -> Any:
    """`infer` as `map_batches` calls it, with the number of the batch."""
    model, detector, blank_filter = parts
    return infer(model, detector, blank_filter, images, mirror)


@jax.jit
def _one_view(model: Model, images: Array) -> Outputs:
    with jax.default_matmul_precision("highest"):
        return model(images)
