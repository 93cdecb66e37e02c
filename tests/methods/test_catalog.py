"""Methods are found by name, no name is treated specially, and the examples in the docs run."""

import re
from pathlib import Path

import numpy as np
import pytest

import jaxossl
from jaxossl import catalog, settings
from jaxossl.errors import InputError
from tests.helpers import open_set
from tests.methods.toy import toy_task

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("name", ["t2t", "orca"])
def test_the_form_without_pretraining_drops_the_first_stage(name):
    full, short = (catalog.method_class(n)() for n in (name, f"{name}-no-pretrain"))
    assert vars(short) == {**vars(full), "pretrain": False}
    stages = [[stage.name for stage in method.stages(toy_task(3))] for method in (full, short)]
    assert stages[0] == ["pretraining", *stages[1]]


@pytest.mark.slow
def test_the_default_method_trains_the_same_under_another_name(tmp_path):
    """So a user's method gets all that a built-in one does."""
    file, data = tmp_path / "mine.py", open_set()
    file.write_text("from jaxossl.methods import sieve\nclass Mine(sieve.Sieve): ...")
    images, _ = data.pop("test")
    options = {"backbone": "small-8", "steps": 12, "batch_size": 8, "unlabeled_batch_size": 8}
    built_in, renamed = (
        jaxossl.fit(**data, method=method, mirror=False, **options).predict(images)
        for method in ("sieve", f"{file}:Mine")
    )
    for column in ("confidence", "unknown_score", "is_unknown"):
        np.testing.assert_array_equal(renamed[column], built_in[column])


@pytest.mark.parametrize("name", catalog.METHODS)
def test_defaults_pass_their_own_checks_and_the_docs_compare_the_method(name):
    method = catalog.method_class(name)
    assert settings.build(method, vars(method()), "setting") == method()
    table = (ROOT / "docs" / "methods.md").read_text()
    [row] = re.findall(rf"^\| \[?`{name}`.*", table, re.MULTILINE)
    if re.search(r"\d \|$", row):
        assert row.endswith(f"| {method.paper_steps:,} |")


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("fixmach", "fixmatch"),
        ("missing.py:Mine", "not a Python file"),
        ("mine.py:Mien", "Mine"),
        ("mine.py:Mine", "not a subclass"),
    ],
)
def test_a_wrong_method_name_gets_a_remedy(reference, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text("class Mine: ...")
    with pytest.raises(InputError, match=message):
        catalog.method_class(reference)


def test_the_examples_of_the_docs_train_and_load_without_their_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs" / "extending.md").read_text()
    examples = dict(re.findall(r"```python\n# (\S+\.py)\n(.*?)```", page, re.DOTALL))
    for name, code in examples.items():
        Path(name).write_text(code)
    method, backbone = re.search(r"--method (\S+) --backbone (\S+)", page).groups()
    data = open_set()
    images, labels = data.pop("test")
    model = jaxossl.fit(
        **data, method=method, backbone=backbone, keep=0.6, steps=50, mirror=False, out="run"
    )
    for name in examples:
        Path(name).unlink()
    trained, loaded = model.predict(images), jaxossl.load("run").predict(images)
    assert (loaded["label"].astype(int) == labels)[labels < 3].mean() >= 0.9
    np.testing.assert_allclose(loaded["unknown_score"], trained["unknown_score"], atol=1e-4)
    assert loaded["unknown_score"][labels < 3].mean() < loaded["unknown_score"][labels >= 3].mean()
