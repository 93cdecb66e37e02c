"""Runs a study's runs one after another, in one process."""

import gc
import logging
from pathlib import Path

import jax

from jaxossl import hosts
from jaxossl.errors import InputError, RunError, cause
from jaxossl.paths import refuse_foreign
from jaxossl.review.stored import METRICS
from jaxossl.runs import folder as run_folder
from jaxossl.runs import pipeline
from jaxossl.runs.backbone import choose_backbone
from jaxossl.runs.config import Config
from jaxossl.studies.manifest import MANIFEST, write_manifest
from jaxossl.studies.study import Runs
from jaxossl.training.stopping import StoppedError, explaining_sigterm

log = logging.getLogger("jaxossl")


@explaining_sigterm()
def sweep(runs: Runs, out: Path, data: Path | None = None, index: int | None = None) -> None:
    """Finish all `runs`, or the one at `index`. Raises `RunError` at the end if any failed."""
    if index is not None and not 0 <= index < len(runs):
        raise InputError(f"--index is {index}, but the study's runs are 0 to {len(runs) - 1}.")
    hosts.connect()
    asked = runs if index is None else [runs[index]]
    done = hosts.from_writer(lambda: _finished(asked, out))
    left = [(entry, config) for entry, config in asked if entry.folder not in done]
    _check_splits(left, data)
    # Loading the data takes seconds, so one finished run speaks for all on whether it is the same.
    for entry, config in [run for run in asked if run[0].folder in done][:1]:
        pipeline.run(config, out / entry.folder, data=data)
    hosts.write_in(out, lambda: write_manifest(out, [entry for entry, _ in runs]))

    log.info("Runs finished: %d. To do: %d.", len(done), len(left))
    failures = []
    for number, (entry, config) in enumerate(left, start=1):
        log.info("\nRun %d of %d: %s", number, len(left), entry.folder)
        if reason := _attempt(config, out / entry.folder, data):
            failures.append(f"  {entry.folder}: {reason}")
        # The caches keep programs and, through their closures, a run's images alive. The next run
        # of the same shapes reads its programs back from the persistent cache.
        jax.clear_caches()
        gc.collect()
    if failures:
        heading = f"{len(failures)} of {len(asked)} runs failed. The same command tries them again."
        raise RunError("\n".join([heading, *failures]))


def _finished(runs: Runs, out: Path) -> list[str]:
    """The folders of finished runs. A folder that holds a run with other settings is refused."""
    refuse_foreign(out, MANIFEST)
    finished = []
    for entry, config in runs:
        folder = out / entry.folder
        if record := run_folder.existing_record(folder):
            run_folder.earlier_choices(folder, record, config)
            finished += [entry.folder] * (folder / METRICS).exists()
    return finished


def _check_splits(runs: Runs, data: Path | None) -> None:
    """Draw each protocol once, so that data which cannot meet one fails before any training."""
    for protocol in dict.fromkeys(config.protocol for _, config in runs):
        configs = [config for _, config in runs if config.protocol == protocol]
        split = pipeline.open_split(configs[0], data)
        for config in {(c.method, c.backbone, c.frozen, c.image_size): c for c in configs}.values():
            choose_backbone(config, split)


def _attempt(config: Config, folder: Path, data: Path | None) -> str | None:
    """Why the run failed, or None."""
    try:
        pipeline.run(config, folder, data=data)
    except StoppedError as error:
        raise StoppedError(f"{folder.name}: {error}") from error
    except (InputError, RunError) as error:
        log.error("Failed: %s", error)
        return str(error)
    except Exception as error:  # a fault in one method, or too little memory for it
        log.exception("Failed:")
        if jax.process_count() > 1:  # the other hosts may be elsewhere in the run
            raise
        return cause(error)
    return None
