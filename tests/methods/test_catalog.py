"""The methods are distinct, the trainer knows none of them, and the examples in the docs run."""

import ast
import inspect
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


def skeleton(source):
    """The shape of a module's functions, without any name, text or number."""
    functions = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef)]
    nodes = [node for function in functions for node in ast.walk(function)]
    return tuple(type(node) for node in nodes if not isinstance(node, ast.Expr | ast.Constant))


def source_of(name):
    return inspect.getsource(inspect.getmodule(catalog.method_class(name)))


def test_no_method_is_a_renamed_copy_of_another():
    copy = source_of("fixmatch").replace("FixMatch", "Other").replace("weak", "mild")
    assert skeleton(copy.replace("0.95", "0.5")) == skeleton(source_of("fixmatch"))
    names = [name for name in catalog.METHODS if not name.endswith("-no-pretrain")]
    assert len({skeleton(source_of(name)) for name in names}) == len(names)


@pytest.mark.parametrize("name", ["t2t", "orca"])
def test_the_form_without_pretraining_drops_the_first_stage(name):
    full, short = (catalog.method_class(n)() for n in (name, f"{name}-no-pretrain"))
    assert vars(short) == {**vars(full), "pretrain": False}
    stages = [[stage.name for stage in method.stages(toy_task(3))] for method in (full, short)]
    assert stages[0] == ["pretraining", *stages[1]]


def test_no_module_of_the_trainer_names_a_method():
    words = {word for name, (at, _) in catalog.METHODS.items() for word in (name, *at.split("."))}
    pattern = re.compile(rf"(?<![a-z0-9])({'|'.join(words)})(?![a-z0-9])", re.IGNORECASE)
    files = list((ROOT / "jaxossl" / "training").glob("*.py"))
    assert files and not [(f.name, word) for f in files for word in pattern.findall(f.read_text())]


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
