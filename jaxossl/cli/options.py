"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

IMAGES = "a folder, an image, a table (CSV, .xlsx, JSON), an .npz or tfds:NAME:SPLIT"
Run = Annotated[Path, Argument(metavar="RUN", help="A run folder.")]
Images = Annotated[str, Argument(metavar="IMAGES", help=f"Images: {IMAGES}.")]
RunOut = Annotated[Path, Option("--out", help="The run folder. The same command resumes it.")]
TableOut = Annotated[Path | None, Option("--out", help="A CSV file; by default standard output.")]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace an existing file, whatever it holds.")
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Data = Annotated[Path | None, Option(help="An .npz or folder in place of the protocol's data set.")]
Assignments = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any other setting. Repeatable.")
]
Keep = Annotated[
    float | None, Option(help="The share of known images to keep, such as 0.99; by default 0.95.")
]
