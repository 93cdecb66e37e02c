"""Commands start fast because each imports only what it uses."""

import dataclasses
import importlib
import pkgutil
import subprocess
import sys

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


def blank_descriptions():
    """What a file would hold for each storable class of the package, with 1 in each field."""
    for found in pkgutil.walk_packages(jaxossl.__path__, "jaxossl."):
        if found.name.startswith(("jaxossl.__main__", "jaxossl.crosscheck.")):
            continue  # the first runs a command, and the rest need PyTorch
        for cls in vars(importlib.import_module(found.name)).values():
            if isinstance(cls, type) and cls.__module__ == found.name:
                try:
                    blank = object.__new__(cls)
                    for field in dataclasses.fields(cls):
                        object.__setattr__(blank, field.name, 1)
                    yield storage.describe(blank, {})
                except TypeError:  # the class is abstract, no dataclass, or not storable
                    continue


LOAD_EACH = """
import sys
for description in {descriptions}:
    # Forget the package, or one class's imports would register the next class.
    for name in [name for name in sys.modules if name.partition(".")[0] == "jaxossl"]:
        del sys.modules[name]
    from jaxossl import storage
    print(type(storage.rebuild(description, dict())).__name__)
"""


@pytest.mark.slow
def test_every_storable_class_loads_in_a_fresh_process():
    descriptions = list(blank_descriptions())
    names = [description["class"] for description in descriptions]
    assert {"Predictor", "WideResNet", "Screen"} < set(names)
    assert python(LOAD_EACH.format(descriptions=descriptions)) == names
