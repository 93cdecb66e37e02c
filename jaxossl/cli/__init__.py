"""The command line. Each command imports what it needs, so that `--help` answers at once."""

import logging
import sys

import typer

from jaxossl import process
from jaxossl.cli import exchange, predicting, studies, training
from jaxossl.errors import InputError, RunError

app = typer.Typer(
    help="Open-set semi-supervised learning: a classifier, an unknown-detector, a screened pool.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for group in (training, predicting, studies, exchange):
    for name, command in group.COMMANDS.items():
        app.command(name)(command)


def main() -> None:
    process.claim()
    log = logging.getLogger("jaxossl")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="jaxossl")
    except (InputError, RunError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
