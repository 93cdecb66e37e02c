"""One run, from checking its input to writing its results."""

import contextlib
import logging
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax

from jaxossl import hosts, memory, process, runtime, storage
from jaxossl.data import Split, protocol_split, save_split, user_split
from jaxossl.errors import InputError
from jaxossl.predictor import Predictor
from jaxossl.review.results import write_results
from jaxossl.review.stored import METRICS, read_json
from jaxossl.runs import folder as run_folder
from jaxossl.runs import plan as planning
from jaxossl.runs.config import Config
from jaxossl.runs.from_features import FrozenJob
from jaxossl.runs.from_pixels import TrainingJob
from jaxossl.runs.inputs import Inputs, Outcome, load_inputs
from jaxossl.runs.models import load_predictor, save_predictor
from jaxossl.runs.record import RECORD, raise_format
from jaxossl.training.stopping import explaining_sigterm

log = logging.getLogger("jaxossl")
Job = FrozenJob | TrainingJob


def open_split(
    config: Config, data: Any = None, labeled: Any = None, unlabeled: Any = None, test: Any = None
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
    return user_split(labeled, unlabeled, test)


def run(
    config: Config, out: Path | None, began: float | None = None, **sources: Any
) -> tuple[Predictor, dict[str, Any] | None]:
    """Train, or resume the run in `out`. Returns the model, and its metrics if they were written.

    `sources` are those of `open_split`.
    """
    began = began or time.monotonic()
    with process.tuned(), explaining_sigterm(), contextlib.ExitStack() as stack:
        hosts.connect()
        runtime.warn_of_old_gpu()
        if out is None:
            return _train(_plan(_load(config, sources), began), None).predictor, None

        chosen = hosts.from_writer(lambda: _enter(stack, out, config))
        inputs = _load(replace(config, **chosen or {}), sources)
        if chosen is not None and hosts.from_writer(lambda: _is_finished(out, inputs)):
            log.info("%s is finished already.", out)
            metrics = read_json(out / METRICS) if runtime.is_writer() else None
            return hosts.from_writer(lambda: load_predictor(out)), metrics

        job = _plan(inputs, began)
        try:
            if chosen is None:
                hosts.write_in(out, lambda: _write_record(out, config, job))
            else:
                hosts.from_writer(lambda: run_folder.warn_of_other_setup(out, job.arithmetic))
                hosts.write_in(out, lambda: raise_format(out))
            hosts.write_in(out, lambda: save_split(inputs.split, out / run_folder.SPLIT))
            outcome = _train(job, out)
        except Exception:
            if chosen is None and runtime.is_writer():
                run_folder.withdraw(out)
            raise
        metrics = hosts.write_in(out, lambda: _write_outcome(out, inputs, outcome))
        return outcome.predictor, metrics if runtime.is_writer() else None


def _enter(stack: contextlib.ExitStack, out: Path, config: Config) -> dict[str, Any] | None:
    """Lock `out`. Returns the choices of the run there, or None if this is a new run."""
    run_folder.existing_record(out)  # someone else's folder gets not even a lock file
    stack.enter_context(run_folder.claim(out))
    record = run_folder.existing_record(out)
    return record and run_folder.earlier_choices(out, record, config)


def _load(config: Config, sources: dict[str, Any]) -> Inputs:
    split = open_split(config, **sources)
    config = planning.choose_network(config, split)
    inputs = load_inputs(config, split)
    if jax.process_count() > 1:
        hosts.check_same((inputs.config, inputs.digests))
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


def _plan(inputs: Inputs, began: float) -> Job:
    with _out_of_memory(inputs.config):
        job = FrozenJob(inputs) if inputs.config.frozen else TrainingJob(inputs, began)
    log.info(inputs.describe())
    log.info(job.describe())
    return job


def _train(job: Job, out: Path | None) -> Outcome:
    with _out_of_memory(job.config):
        outcome = job.run(out)
    for note in outcome.notes:
        log.info(note)
    return outcome


def _out_of_memory(config: Config) -> contextlib.AbstractContextManager[None]:
    return memory.explained(
        "Or give a smaller --image-size, or smaller batches with "
        f"--set batch_scale={(config.batch_scale or 1) / 2:g}."
    )


def _write_record(out: Path, asked: Config, job: Job) -> None:
    run_folder.write_record(
        out,
        run_folder.as_mapping(job.config),
        devices=runtime.describe_devices(),
        arithmetic=job.arithmetic,
        split=job.inputs.digests,
        chosen=planning.chosen_keys(asked, job.config),
        paper_schedule=asked.steps == "paper",
    )


def _write_outcome(out: Path, inputs: Inputs, outcome: Outcome) -> dict[str, Any]:
    save_predictor(outcome.predictor, out)
    for name, value in outcome.files.items():
        storage.save(value, out / name)
    return write_results(out, inputs.findings(outcome))
