"""One run, from checking its input to writing its results."""

import contextlib
import json
import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxossl import hosts, memory, process, runtime
from jaxossl.data import Split, protocol_split, save_split, user_split
from jaxossl.data.split_files import split_text
from jaxossl.errors import InputError
from jaxossl.evaluation.overlap import OVERLAP, fingerprints
from jaxossl.evaluation.scored import Findings
from jaxossl.paths import write_text
from jaxossl.predictor import Predictor
from jaxossl.review.results import result_files, write_files, write_results
from jaxossl.review.stored import METRICS
from jaxossl.runs import folder as run_folder
from jaxossl.runs.config import Config
from jaxossl.runs.files import FINGERPRINTS, SPLIT, Files, method_files, read_files
from jaxossl.runs.finished import refresh
from jaxossl.runs.from_features import fit_features
from jaxossl.runs.from_pixels import train_network
from jaxossl.runs.inputs import Inputs, load_inputs
from jaxossl.runs.models import TrainedModel, load_predictor, save_predictor, with_files
from jaxossl.runs.plan import Plan, make_plan
from jaxossl.runs.record import CONFIG, RECORD, raise_format
from jaxossl.training.stopping import explaining_sigterm

log = logging.getLogger("jaxossl")


class _Reading(NamedTuple):
    """How a run reads its data. The defaults are those of a new run."""

    adaptive: bool = True
    stretch: bool = True
    classes: Sequence[str] = ()


def open_split(
    config: Config,
    data: Any = None,
    labeled: Any = None,
    unlabeled: Any = None,
    test: Any = None,
    known: Sequence[str] = (),
) -> Split:
    """The config's protocol, on `data` if given, or else the user's own images."""
    if config.protocol is not None:
        if not (labeled is None and unlabeled is None and test is None):
            raise InputError(
                "This config has a protocol, which draws its own images. Leave out --labeled, "
                "--unlabeled and --test, and give your copy of the data set with --data."
            )
        return protocol_split(config.protocol, config.seed, None if data is None else Path(data))
    if data is not None:
        raise InputError("--data replaces a protocol's data set. Give a config, such as paf/mnist.")
    if labeled is None:
        raise InputError(
            "There are no labeled images. Give --labeled, or a config such as paf/mnist."
        )
    return user_split(labeled, unlabeled, test, known=known)


def run(
    config: Config, out: Path | None, began: float | None = None, **sources: Any
) -> TrainedModel:
    """Train, or resume the run in `out`. `sources` are those of `open_split`."""
    began = began or time.monotonic()
    with process.tuned(), explaining_sigterm(), contextlib.ExitStack() as stack:
        hosts.connect()
        runtime.warn_of_old_gpu()
        if out is None:
            return _with_notes_told(
                _run_in_memory(_plan(config, _load(config, sources, _Reading()), began))
            )

        earlier = hosts.from_writer(lambda: _enter(stack, out, config))
        # What an earlier start chose is now part of the request, so the plan comes out the same.
        request = replace(config, **earlier or {})
        # A run goes on reading its data in the way that it was begun with.
        reading = () if earlier is None else hosts.from_writer(lambda: _reading_of(out))
        inputs = _load(request, sources, _Reading(*reading))
        if earlier is not None:  # the backbone is given now, so its reasons come from the record
            notes = hosts.from_writer(lambda: _backbone_notes(out))
            inputs = replace(inputs, backbone=replace(inputs.backbone, notes=tuple(notes)))
        if earlier is not None and hosts.from_writer(lambda: _is_finished(out, inputs)):
            log.info("%s is finished already.", out)
            predictor = hosts.from_writer(lambda: load_predictor(out))
            refresh(out, inputs, predictor)
        else:
            predictor = _run_in_folder(_plan(request, inputs, began), out, is_new=earlier is None)
        return _with_notes_told(with_files(predictor, _writers_files(out)))


def _with_notes_told(model: TrainedModel) -> TrainedModel:
    for note in (model.metrics or {}).get("notes", ()):
        log.log(logging.WARNING if note.startswith(OVERLAP) else logging.INFO, note)
    return model


def _run_in_memory(plan: Plan) -> TrainedModel:
    predictor, findings = _carry_out(plan, None)
    texts = {CONFIG: _record(plan), SPLIT: split_text(plan.inputs.split)}
    files = {name: text.encode() for name, text in texts.items()}
    return with_files(predictor, {**files, **method_files(findings), **result_files(findings)})


def _run_in_folder(plan: Plan, out: Path, is_new: bool) -> Predictor:
    try:
        if is_new:
            hosts.write_in(out, lambda: write_text(out / CONFIG, _record(plan)))
        else:
            hosts.from_writer(lambda: run_folder.warn_of_other_setup(out, _arithmetic(plan)))
            hosts.write_in(out, lambda: raise_format(out))
        hosts.write_in(out, lambda: save_split(plan.inputs.split, out / SPLIT))
        predictor, findings = _carry_out(plan, out)
    except Exception:
        if is_new and runtime.is_writer():
            run_folder.withdraw(out)
        raise
    hosts.write_in(out, lambda: save_predictor(predictor, out))
    hosts.write_in(out, lambda: write_files(out, method_files(findings)))
    hosts.write_in(out, lambda: write_results(out, findings))
    return predictor


def _enter(stack: contextlib.ExitStack, out: Path, config: Config) -> dict[str, Any] | None:
    """Lock `out`. Returns the choices of the run there, or None if this is a new run."""
    run_folder.existing_record(out)  # someone else's folder gets not even a lock file
    stack.enter_context(run_folder.claim(out))
    if (record := run_folder.existing_record(out)) is None:
        return None
    earlier = run_folder.earlier_choices(out, record, config)
    if config.own_method is not None or config.own_backbone is not None:
        log.warning(
            f"{out} holds this run already, so it does not start anew. Your classes count by their "
            "names and fields alone: if you have changed their code, give another `out`."
        )
    return earlier


def _reading_of(out: Path) -> tuple[Any, ...]:
    record, split = run_folder.read_record(out)[RECORD], out / SPLIT
    classes: list[str] = []
    with contextlib.suppress(OSError, ValueError, KeyError):  # the run writes this file again
        classes = json.loads(split.read_bytes())["classes"]
    return bool(record.get("adaptive_pixels")), bool(record.get("stretched_pixels")), classes


def _backbone_notes(out: Path) -> list[str]:
    return list(run_folder.read_record(out)[RECORD].get("backbone_notes", ()))


def _load(config: Config, sources: dict[str, Any], reading: _Reading) -> Inputs:
    split = open_split(config, **sources, known=reading.classes)
    log.info(split.describe_classes())
    inputs = load_inputs(config, split, reading.adaptive, reading.stretch)
    if jax.process_count() > 1:
        hosts.check_same((run_folder.as_mapping(config), inputs.backbone, inputs.digests))
    return inputs


def _is_finished(out: Path, inputs: Inputs) -> bool:
    """Whether the run in `out` is finished. A run on other data is refused."""
    record = run_folder.read_record(out)
    for part, digest in inputs.digests.items():
        if record[RECORD].get("split", {}).get(part) != digest:
            raise InputError(
                f"{out} holds a run on other data: the {part} images or their labels differ. "
                "Give the same data to resume it, or another --out."
            )
    return (out / METRICS).exists()


def _plan(config: Config, inputs: Inputs, began: float) -> Plan:
    with _out_of_memory(config.batch_scale):
        plan = make_plan(config, inputs, began)
    log.info(inputs.describe())
    log.info(plan.describe())
    return plan


def _carry_out(plan: Plan, out: Path | None) -> tuple[Predictor, Findings]:
    with _out_of_memory(plan.choices().get("batch_scale")):
        predictor, findings = train_network(plan, out) if plan.training else fit_features(plan)
    inputs, split = plan.inputs, plan.inputs.split
    seen = {
        "labeled": fingerprints(split.labeled, inputs.labeled),
        "pool": fingerprints(split.pool, inputs.pool),
    }
    files, notes = {**findings.files, FINGERPRINTS: seen}, inputs.backbone.notes + findings.notes
    return predictor, replace(findings, files=files, notes=notes)


def _out_of_memory(batch_scale: float | None) -> contextlib.AbstractContextManager[None]:
    return memory.explained(
        "Or give a smaller --image-size, or smaller batches with "
        f"--set batch_scale={(batch_scale or 1) / 2:g}."
    )


def _record(plan: Plan) -> str:
    """The config.yaml of a new run."""
    asked = run_folder.as_mapping(plan.config)
    planned = asked | plan.choices()
    return run_folder.record_text(
        planned,
        devices=runtime.describe_devices(),
        arithmetic=_arithmetic(plan),
        split=plan.inputs.digests,
        adaptive_pixels=bool(plan.inputs.format and plan.inputs.format.adaptive),
        stretched_pixels=True,
        backbone_notes=list(plan.inputs.backbone.notes),
        chosen=[key for key in asked if planned[key] != asked[key]],
        paper_schedule=plan.config.steps == "paper",
    )


def _arithmetic(plan: Plan) -> str | None:
    return plan.training.arithmetic if plan.training else None


def _writers_files(out: Path) -> Files:
    """Only the writer can see the folder. It sends the other hosts each file as an array."""
    arrays = hosts.from_writer(
        lambda: {name: np.frombuffer(data, np.uint8) for name, data in read_files(out).items()}
    )
    return {name: array.tobytes() for name, array in arrays.items()}
