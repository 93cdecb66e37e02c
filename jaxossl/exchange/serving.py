"""A predictor as one zip file that JAX alone can serve. docs/export.md shows how."""

import dataclasses
import json
import zipfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxossl.errors import InputError
from jaxossl.models.portable import export_batched
from jaxossl.models.tiles import to_float
from jaxossl.predictor import Predictor, infer
from jaxossl.runs.models import NO_CLASSIFIER
from jaxossl.scores.confidence import max_softmax

FORMAT = 1
PROGRAM, ABOUT = "model.jax", "about.json"


def describe_input(predictor: Predictor) -> dict[str, Any]:
    if predictor.format is None:
        return {"embedding_width": predictor.input_shape[0]}
    return dataclasses.asdict(predictor.format)


def export_jax(predictor: Predictor, path: Path) -> None:
    if not predictor.classes:
        raise InputError(NO_CLASSIFIER)
    # As JAX arrays, weights that the program uses twice are stored once.
    model, detector = jax.tree.map(jnp.asarray, (predictor.model, predictor.detector))

    def serve(inputs: Array) -> dict[str, Array]:
        found = infer(model, detector, predictor.blank_filter, to_float(inputs), predictor.mirror)
        logits, scores, is_blank = found["logits"], found["unknown_score"], found.pop("is_blank")
        p_correct = jnp.full_like(scores, jnp.nan)
        if predictor.calibration is not None:
            p_correct = predictor.calibration.p_correct(logits, scores, is_blank)
        return found | {
            "label": logits.argmax(axis=-1).astype(jnp.int32),
            "confidence": max_softmax(logits),
            "is_unknown": (scores > jnp.float32(predictor.cutoff.threshold)) | is_blank,
            "p_correct": p_correct,
        }

    dtype = jnp.float32 if predictor.format is None else jnp.uint8
    program = export_batched(serve, jax.ShapeDtypeStruct((1, *predictor.input_shape), dtype))
    about = {
        "format": FORMAT,
        "jax": jax.__version__,
        "classes": predictor.classes,
        "cutoff": dataclasses.asdict(predictor.cutoff),
        **describe_input(predictor),
    }
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(ABOUT, json.dumps(about, indent=2))
        archive.writestr(PROGRAM, program)
