"""LSUN's databases, read with lmdb.

TFDS reads them with tensorflow-io, which does not load beside a current TensorFlow.
"""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def examples(extracted_dir: Path, file_path: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Takes the place of the stock builder's `_generate_examples`, with the same keys."""
    import lmdb

    folder = str(Path(extracted_dir) / file_path)
    # Nothing else writes to it, and a lock fails on some network file systems.
    with lmdb.open(folder, readonly=True, lock=False) as database, database.begin() as reading:
        for row, (name, encoded) in enumerate(reading.cursor()):
            yield row, {"id": name.decode(), "image": io.BytesIO(encoded)}
