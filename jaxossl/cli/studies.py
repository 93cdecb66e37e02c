"""Commands for many runs: sweep and report."""

import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from jaxossl.cli.options import Assignments, Data, Overwrite
from jaxossl.errors import InputError

log = logging.getLogger("jaxossl")


def sweep(
    study: Annotated[
        str, Argument(metavar="STUDY", help="A YAML file, or a name like studies/mnist.")
    ],
    out: Annotated[
        Path | None, Option(help="The study's folder. The same command resumes it.")
    ] = None,
    index: Annotated[int | None, Option(help="Do only this run, counted from 0.")] = None,
    listing: Annotated[
        bool, Option("--list", help="Print each run's index and name, and train nothing.")
    ] = False,
    data: Data = None,
    assignments: Assignments = None,
) -> None:
    """Train methods × mismatches × seeds on identical splits."""
    if out is None and not listing:
        raise InputError("Give --out FOLDER for the study's runs, or --list to see them.")
    from jaxossl.runs.config import parse_assignments
    from jaxossl.studies.study import read_study

    runs = read_study(study, parse_assignments(assignments or ()))
    if listing or out is None:
        print("\n".join(f"{number}\t{entry.folder}" for number, (entry, _) in enumerate(runs)))
        log.info("%d runs: --index 0 to %d.", len(runs), len(runs) - 1)
        return
    from jaxossl.studies.sweep import sweep

    sweep(runs, out, data, index)
    log.info("Done. `jaxossl report` on %s writes the tables.", out)


def report(
    folder: Annotated[
        Path, Argument(metavar="RUN_OR_FOLDER", help="A run, a study, or any folder of runs.")
    ],
    overwrite: Overwrite = False,
) -> None:
    """Write a run's report.html again, or the tables and the plot of a folder of runs."""
    from jaxossl.runs.record import CONFIG, read_record

    if (folder / CONFIG).is_file():
        from jaxossl.review.report import write_report

        read_record(folder)
        print(f"Wrote {write_report(folder, overwrite)}.")
        return
    from jaxossl.studies.report import write_study_report

    print(write_study_report(folder, overwrite))
    log.info("Wrote report.md, report.tex, report.csv, report.png and runs.csv in %s.", folder)


COMMANDS = {"sweep": sweep, "report": report}
