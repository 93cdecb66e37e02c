"""Commands start fast because each imports only what it uses."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import jaxossl
from jaxossl import storage
from jaxossl.review.results import write_results
from jaxossl.runs.folder import write_record
from tests.evaluation.made import findings
from tests.helpers import imported_by, open_set


def test_methods_are_listed_without_jax():
    modules = imported_by("methods")
    assert "jaxossl.catalog" in modules and "jax" not in modules


@pytest.mark.parametrize("command", ["report", "suggest"])
def test_stored_results_are_read_without_jax(command, tmp_path):
    write_record(tmp_path, {})
    write_results(tmp_path, findings())
    modules = imported_by(command, tmp_path)
    assert f"jaxossl.review.{command}" in modules and "jax" not in modules


def python(code):
    return subprocess.check_output([sys.executable, "-c", code], text=True).split()


def test_a_studys_tables_need_no_jax():
    modules = python("import sys, jaxossl.studies.report; print(*sys.modules)")
    assert "jaxossl.studies.tables" in modules and "jax" not in modules


def test_predicting_imports_nothing_that_only_learning_needs(tmp_path):
    (images, labels), pool = open_set()["labeled"], open_set()["unlabeled"]
    labeled, pool = (x.reshape(len(x), -1) / 255 for x in (images, pool))
    jaxossl.fit((labeled, labels), pool, out=tmp_path)
    modules = python(
        f"import sys, jaxossl, numpy; jaxossl.predict({str(tmp_path)!r}, numpy.ones((1, 64)));"
        "print(*sys.modules)"
    )
    assert "jaxossl.frozen.detector" in modules
    assert not {"scipy.linalg", "sklearn", "optax", "orbax", "torch"} & set(modules)


def test_loading_knows_the_module_of_every_storable_class():
    root, marked = Path(jaxossl.__file__).parent, r"storable\n(?:@.*\n)*class (\w+)"
    found = {
        ".".join(path.relative_to(root).with_suffix("").parts): tuple(names)
        for path in root.rglob("*.py")
        if (names := re.findall(marked, path.read_text("utf-8")))
    }
    assert found == storage.MODULES
