"""Methods and backbones that `fit` gets as Python objects."""

import functools
import json
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import flax.linen as nn
import numpy as np
import pytest
import yaml

import jaxossl
from jaxossl.errors import InputError
from jaxossl.methods import Method
from jaxossl.methods.paf import Paf
from jaxossl.methods.sieve import Sieve
from jaxossl.models.heads import Linear, UnitLinear
from jaxossl.runs.config import resolve
from jaxossl.runs.folder import as_mapping
from tests.faults.toy import BACKBONE, METHOD, OneDenseLayer, Toy
from tests.helpers import open_set

DATA = open_set()
IMAGES = DATA["test"][0]


class Net(nn.Module):
    widths: Any
    activation: Callable = nn.relu

    @nn.compact
    def __call__(self, images, train=False):
        x = images.reshape(len(images), -1)
        for width in self.widths:
            x = self.activation(nn.Dense(width)(x))
        return x


@dataclass(frozen=True, kw_only=True)
class Mine(Toy):
    extra: Any = None
    warm_up: int = 0


def fit(out=None, **changes):
    own = {"method": Mine(extra=lambda x: x), "backbone": Net([12, 6]), "steps": 12}
    return jaxossl.fit(**DATA, **own | changes, out=out)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    out = tmp_path_factory.mktemp("own")
    fit(out, checkpoint_seconds=1e6)
    return out


def test_objects_and_classes_train_as_their_file_does():
    named = fit(method=METHOD, backbone=BACKBONE).predict(IMAGES)
    for method, backbone in ((Toy(), OneDenseLayer), (Toy, OneDenseLayer())):
        np.testing.assert_equal(fit(method=method, backbone=backbone).predict(IMAGES), named)


def test_the_objects_fields_are_used_and_recorded(finished):
    record = yaml.safe_load((finished / "config.yaml").read_bytes())
    assert record["backbone"] == "python:Net(widths=(12, 6), activation=relu)"
    assert record["settings"] == {
        "python:Mine": {"nan_from": 10**6, "extra": "<lambda>", "warm_up": 0}
    }
    assert jaxossl.load(finished).features(IMAGES / 255).shape == (len(IMAGES), 6)
    with pytest.raises(jaxossl.RunError, match="NaN"):
        fit(method=Mine(nan_from=2))


def test_new_but_equal_objects_resume_exactly_and_are_warned_about(finished, tmp_path, caplog):
    run = shutil.copytree(finished, tmp_path / "run")
    shutil.rmtree(run / "checkpoints" / "12")
    for name in ("metrics.json", "pool.csv"):
        (run / name).unlink()
    with caplog.at_level("INFO", "jaxossl"):
        fit(run)
    assert "Resuming from step 4" in caplog.text and "changed their code" in caplog.text
    assert (run / "pool.csv").read_bytes() == (finished / "pool.csv").read_bytes()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"backbone": Net([12, 7])}, r"\(12, 6\).*\(12, 7\)"),
        ({"backbone": Net([12, 6], nn.gelu)}, "activation=gelu"),
        ({"method": Toy()}, "'python:Mine', but this command has 'python:Toy'"),
        ({"warm_up": 3}, "warm_up=0, but this command has 3"),
    ],
)
def test_other_objects_do_not_resume_the_run(finished, change, message):
    with pytest.raises(InputError, match=message):
        fit(finished, **change)


def test_fields_of_any_kind_are_told_apart_but_not_by_their_address():
    def recorded():
        values = [np.zeros(5000), np.eye(1, 5000, 2500)[0], np.float32(2), object(), {1, 2}]
        values += [functools.partial(max, 1), functools.partial(max, 2), Linear(3), UnitLinear(3)]
        configs = [resolve(None, {"method": Mine(extra=value)}) for value in values]
        return configs, [yaml.safe_dump(as_mapping(config)) for config in configs]

    (_, first), (_, second) = recorded(), recorded()
    assert first == second and len(set(first)) == len(first)


def test_the_librarys_own_method_objects_stand_for_their_names(tmp_path):
    (file := tmp_path / "mine.yaml").write_text("settings: {paf: {views: 2}}")
    assert resolve(file, {"method": Paf}) == resolve(file, {"method": "paf"})
    by_name = resolve(None, {"method": "paf", "rate": 0.5, "threshold": 0.7})
    assert resolve(file, {"method": Paf(rate=0.5), "threshold": 0.7}) == by_name
    with pytest.raises(InputError, match=r"threshold is 1\.5"):
        resolve(None, {"method": Sieve(threshold=1.5)})


def test_a_subclass_is_not_replaced_by_its_parents_frozen_form():
    class Changed(Sieve):
        pass

    labeled = np.random.default_rng(0).normal(size=(6, 4)), [0, 1] * 3
    with pytest.raises(InputError, match="only the methods sieve and supervised"):
        jaxossl.fit(labeled, method=Changed())


def test_a_runs_config_asks_for_its_objects_again(finished):
    config = finished / "config.yaml"
    with pytest.raises(InputError, match=r"Give it again.*method=Mine"):
        resolve(config, {})
    with pytest.raises(InputError, match=r"Give it again.*backbone=Net"):
        resolve(config, {"method": Mine()})
    assert resolve(config, {"method": Mine(), "backbone": Net([12, 6])}).steps == 12


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"method": 3}, "subclass of jaxossl.methods.Method"),
        ({"method": Net}, "subclass of jaxossl.methods.Method"),
        ({"method": Method}, "Cannot make the method Method.*stages"),
        ({"warmup": 1}, "Did you mean 'warm_up'"),
        ({"backbone": 3}, "backbone is 3"),
        ({"backbone": lambda images, train: images}, r"flax\.linen\.Module"),
        ({"backbone": Net}, "Net cannot be used.*widths"),
        ({"backbone": Net(np.ones(2))}, "hashable"),
        ({"backbone": nn.Dense(3)}, r"backbone\(images, train\)"),
        ({"frozen": True}, "needs a pretrained backbone"),
    ],
)
def test_unfit_objects_are_refused_before_anything_is_written(change, message, tmp_path):
    with pytest.raises(InputError, match=message):
        fit(tmp_path / "run", **change)
    assert not (tmp_path / "run").exists()


NOTEBOOK = """
import json, sys
import flax.linen as nn
import jaxossl
from tests.faults.toy import Toy
from tests.helpers import open_set

class MyMethod(Toy):
    pass

class MyNet(nn.Module):
    @nn.compact
    def __call__(self, images, train=False):
        return nn.tanh(nn.Dense(5)(images.reshape(len(images), -1)))

data = open_set()
model = jaxossl.fit(**data, method=MyMethod(), backbone=MyNet(), steps=12)
model.save(sys.argv[1])
print(json.dumps(model.predict_proba(data["test"][0]).tolist()))
"""


@pytest.mark.slow
def test_classes_that_never_had_a_file_are_not_needed_to_load_their_model(tmp_path):
    command = [sys.executable, "-c", NOTEBOOK, tmp_path]
    expected = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
    np.testing.assert_allclose(jaxossl.load(tmp_path).predict_proba(IMAGES), expected, atol=1e-5)
