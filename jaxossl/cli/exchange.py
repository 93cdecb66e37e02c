"""Commands that move models in and out: export, import and crosscheck."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from jaxossl.cli.options import IMAGES, Data, Json, Keep, Overwrite, Run
from jaxossl.errors import InputError, RunError

AGAIN = "As given to train; for a split's .npz, where the run cannot find its images."


def export(
    run: Run,
    format: Annotated[
        str, Option(help="jax: serve it without jaxossl. torch: a state dict. split: its images.")
    ],
    out: Annotated[
        Path, Option(help="A .zip (jax), .safetensors or .pth (torch), .json or .npz (split).")
    ],
    keep: Keep = None,
    overwrite: Overwrite = False,
    data: Data = None,
    labeled: Annotated[list[str] | None, Option(help=AGAIN)] = None,
    unlabeled: Annotated[list[str] | None, Option(help=AGAIN)] = None,
    test: Annotated[str | None, Option(help=AGAIN)] = None,
) -> None:
    """Write a run's model or split to one file."""
    from jaxossl.exchange.export import export

    sources = {"labeled": labeled or None, "unlabeled": unlabeled or None, "test": test}
    export(run, format, out, overwrite, keep, data=data, **sources)
    print(f"Wrote {out}.")


def import_(
    checkpoint: Annotated[
        Path, Argument(metavar="CHECKPOINT", help="A .safetensors file, or one of torch.save.")
    ],
    variant: Annotated[
        str, Option(help="A, B, C, D, wad-teacher, or a code base: openmatch, t2t, usb, wad, ...")
    ],
    out: Annotated[Path, Option(help="A new run folder.")],
    entry: Annotated[
        str | None, Option(help="Such as state_dict or model; by default the EMA copy.")
    ] = None,
    slope: Annotated[
        float | None, Option(help="Of a WideResNet's leaky ReLUs; by default 0.1. 0 is plain ReLU.")
    ] = None,
    classes: Annotated[
        str | None, Option(help="Names in the order of the outputs, with commas between.")
    ] = None,
    mean: Annotated[
        str | None, Option(help="Of the input in [0, 1], such as 0.49,0.48,0.45.")
    ] = None,
    std: Annotated[str | None, Option(help="Like --mean. Both default to the variant's.")] = None,
    whiten: Annotated[
        str | None, Option(metavar="IMAGES", help="Instead, fit WAD's ZCA to these images.")
    ] = None,
    image_size: Annotated[int | None, Option(help="Side in pixels; by default 32.")] = None,
    labeled: Annotated[
        str | None, Option(help=f"To set the cutoff, and a teacher's anchors: {IMAGES}.")
    ] = None,
) -> None:
    """Make a run folder from a PyTorch WideResNet or from WAD's teacher."""
    from jaxossl.exchange.importing import import_checkpoint

    import_checkpoint(
        checkpoint,
        variant,
        out,
        entry=entry,
        slope=slope,
        classes=None if classes is None else classes.split(","),
        mean=_numbers("--mean", mean),
        std=_numbers("--std", std),
        whiten=whiten,
        image_size=image_size,
        labeled=labeled,
    )
    print(f"Wrote {out}.")


def _numbers(option: str, text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(number) for number in text.split(",")]
    except ValueError:
        raise InputError(f"{option} is {text!r}. Give numbers with commas between.") from None


def crosscheck(
    depth: Annotated[int, Option(help="Of the WideResNet.")] = 28,
    width: Annotated[int, Option(min=1, help="Of the WideResNet.")] = 2,
    teacher_width: Annotated[int, Option(min=1, help="Of the teacher's stem; WAD has 64.")] = 16,
    image_size: Annotated[int, Option(min=8, max=48, help="Side in pixels.")] = 16,
    batch_size: Annotated[int, Option(min=2, help="Labeled images a step.")] = 4,
    float64: Annotated[
        bool, Option("--float64", help="Take the steps in float64, where the runs cannot drift.")
    ] = False,
    seed: Annotated[int, Option(min=0, help="Of the weights and the images.")] = 0,
    as_json: Json = False,
) -> None:
    """Give JAX and a PyTorch reference the same weights and batches, and compare the results."""
    from jaxossl.crosscheck import crosscheck

    table = crosscheck(
        depth=depth,
        width=width,
        teacher_width=teacher_width,
        image_size=image_size,
        batch_size=batch_size,
        float64=float64,
        seed=seed,
    )
    print(json.dumps([row._asdict() for row in table], indent=2) if as_json else table)
    if failed := table.failed:
        raise RunError(f"{len(failed)} of {len(table)} differences are past their tolerance.")


COMMANDS = {"export": export, "import": import_, "crosscheck": crosscheck}
