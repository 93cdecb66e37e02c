"""One run, from checking its input to writing its results."""

import contextlib
import json
import logging
import time
from pathlib import Path
from typing import Any

from jaxossl import runtime, storage
from jaxossl.data import Split, protocol_split, save_split, user_split
from jaxossl.errors import InputError
from jaxossl.evaluation.results import write_results
from jaxossl.predictor import Predictor
from jaxossl.runs import folder as run_folder
from jaxossl.runs import plan as planning
from jaxossl.runs.config import RECORD, Config
from jaxossl.runs.from_features import FrozenJob
from jaxossl.runs.from_pixels import TrainingJob
from jaxossl.runs.inputs import load_inputs
from jaxossl.runs.models import load_predictor, save_predictor

log = logging.getLogger("jaxossl")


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
    runtime.prepare()
    if out is not None:
        run_folder.existing_record(out)  # before a download, and before the folder is created
    split = open_split(config, **sources)
    with contextlib.ExitStack() as stack:
        record = None
        if out is not None:
            if runtime.is_writer():
                stack.enter_context(run_folder.claim(out))
            record = run_folder.existing_record(out)
        plan = run_folder.resumed_plan(out, record, config) if out and record else config
        inputs = load_inputs(planning.choose_network(plan, split), split)
        if out and record:
            _check_same_data(out, record[RECORD]["split"], inputs.digests)
            if (out / run_folder.METRICS).exists():
                log.info("%s is finished already.", out)
                return load_predictor(out), json.loads((out / run_folder.METRICS).read_bytes())

        job = FrozenJob(inputs) if inputs.config.frozen else TrainingJob(inputs, began)
        log.info(inputs.describe())
        log.info(job.describe())
        if out is not None and runtime.is_writer():
            if record is None:
                chosen = planning.chosen_keys(config, job.config)
                values = run_folder.as_mapping(job.config)
                run_folder.write_record(out, values, split=inputs.digests, chosen=chosen)
            save_split(split, out / run_folder.SPLIT)
        outcome = job.run(out)
        for note in outcome.notes:
            log.info(note)
        if out is None:
            return outcome.predictor, None
        if runtime.is_writer():
            save_predictor(outcome.predictor, out)
            for name, value in outcome.files.items():
                storage.save(value, out / name)
        findings = inputs.findings(outcome)
        return outcome.predictor, write_results(out, findings) if runtime.is_writer() else None


def _check_same_data(out: Path, stored: dict[str, Any], found: dict[str, Any]) -> None:
    for part, digest in found.items():
        if stored[part] != digest:
            raise InputError(
                f"{out} holds a run on other data: the {part} images or their labels differ. "
                "Give the same data to resume it, or another --out."
            )
