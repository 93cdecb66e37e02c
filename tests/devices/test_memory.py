"""Batches fit a device's memory, which the CPU here is told that it has, or the error says why."""

import dataclasses
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import jaxossl
from jaxossl import hosts, memory, theory
from jaxossl.data import open_source
from jaxossl.errors import RunError
from jaxossl.frozen import embed_source
from jaxossl.methods.paf.detector import Instability
from jaxossl.models.pretrained import load_pretrained
from jaxossl.models.tiles import map_batches
from jaxossl.training import trainer
from jaxossl.training.rehearsal import Rehearsal
from tests.faults.toy import BACKBONE, METHOD, Toy, assert_close, toy_task
from tests.helpers import open_set, shapes
from tests.pretrained.tiny import write_dinov2

IMAGES = shapes(np.arange(300) % 3)
TOY = {"method": METHOD, "backbone": BACKBONE}


def exhausted(*_, **__):
    raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate")


@pytest.fixture
def squeezed(monkeypatch):
    """`squeezed(call)` runs it on a large device, then on one a little short of its largest need.

    It checks that everything then fits, and gives both results.
    """
    peaks, halvings = [], memory.halvings

    def recording(programs, batch, together=False):
        times = halvings(programs, batch)
        peaks.extend(memory.peak_bytes(program.compile()) for program in programs(times))
        return times

    def squeeze(call):
        monkeypatch.setattr(memory, "halvings", recording)
        monkeypatch.setattr(memory, "device_bytes", lambda: 2**40)
        roomy, room = call(), 0.9 * max(peaks)
        peaks.clear()
        monkeypatch.setattr(memory, "device_bytes", lambda: room / memory.PROGRAM_SHARE)
        tight = call()
        assert max(peaks) <= room
        return roomy, tight

    return squeeze


@pytest.fixture(scope="module")
def model():
    return jaxossl.fit(**open_set(), **TOY, steps=4)


@pytest.fixture
def pretrained(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXOSSL_CACHE", str(tmp_path / "cache"))
    write_dinov2(tmp_path / "model")
    return load_pretrained(tmp_path / "model", 32)


def test_the_peak_counts_inputs_and_outputs_and_a_donated_array_once():
    def peak(**options):
        return memory.peak_bytes(jax.jit(jnp.sin, **options).lower(jnp.ones(1000)).compile())

    assert (peak(), peak(donate_argnums=0)) == (8000, 4000)


@dataclasses.dataclass
class Program:
    need: int

    def compile(self):
        return exhausted() if self.need > 50_000 else self.need


@given(st.integers(0, 3000), st.integers(1, 200), st.integers(1, 1000), st.integers(1, 50_000))
def test_a_batch_is_halved_until_it_fits_and_no_further(fixed, per_image, batch, limit):
    def need(times):
        return fixed + per_image * batch / 2**times

    most = int(np.log2(batch))
    fitting = [times for times in range(most) if need(times) <= memory.PROGRAM_SHARE * limit]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "device_bytes", lambda: limit)
        patch.setattr(memory, "peak_bytes", lambda compiled: compiled)
        found = memory.halvings(lambda times: [Program(1), Program(need(times))], batch)
    assert found == min(fitting, default=most)


def test_a_runs_batches_shrink_to_fit_and_it_says_so(tmp_path, monkeypatch, caplog):
    needs, programs = [], Rehearsal.programs

    def recording(rehearsal):
        needs.append(max(memory.peak_bytes(stage.compile()) for stage in programs(rehearsal)))
        return programs(rehearsal)

    def scale_on(name, limit, **settings):
        monkeypatch.setattr(memory, "device_bytes", lambda: limit / memory.PROGRAM_SHARE)
        jaxossl.fit(**open_set(), **TOY, steps=4, out=tmp_path / name, **settings)
        return yaml.safe_load((tmp_path / name / "config.yaml").read_bytes())["batch_scale"]

    monkeypatch.setattr(Rehearsal, "programs", recording)
    caplog.set_level(logging.INFO, "jaxossl")
    assert scale_on("large", 2**40) == 1 and "to fit the device" not in caplog.text
    assert scale_on("small", needs[0] - 100) == 0.5 and needs[-1] <= needs[0] - 100
    assert "The batches are divided by 2, to fit the device's memory." in caplog.text
    assert scale_on("given", needs[0] - 100, batch_scale=1) == 1
    assert scale_on("small", 2**40) == 0.5  # the same command on another card keeps its plan


def test_the_labels_only_training_fits_too(monkeypatch):
    """Its step has 128 images, and the toy method's 14."""
    sizes, train = [], trainer.Trainer.train

    def recording(self):
        sizes.append(self.stages[-1].images_per_step)
        return train(self)

    def excess(programs, together=False):
        images = (leaf for program in programs for leaf in jax.tree.leaves(program.args_info))
        return sum(leaf.shape[1] for leaf in images if len(leaf.shape) == 5) / 40

    monkeypatch.setattr(trainer.Trainer, "train", recording)
    monkeypatch.setattr(memory, "device_bytes", lambda: 2**40)
    monkeypatch.setattr(memory, "excess", excess)
    jaxossl.fit(**open_set(), **TOY, steps=4, compare=True, mirror=False, turns="none")
    assert sizes == [14, 32]


def test_a_run_whose_smallest_batches_do_not_fit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "device_bytes", lambda: 100)
    with pytest.raises(RunError, match="Even the smallest batches"):
        jaxossl.fit(**open_set(), **TOY, steps=4, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_hosts_take_the_batch_of_the_one_with_least_room(monkeypatch):
    other_host = iter([3.0, 0.75])
    monkeypatch.setattr(hosts, "from_each", lambda act: [act(), next(other_host)])
    monkeypatch.setattr(memory, "device_bytes", lambda: 1000)
    monkeypatch.setattr(memory, "peak_bytes", lambda compiled: compiled)
    assert memory.halvings(lambda times: [Program(1)], 64) == 0
    assert memory.halvings(lambda times: [Program(1)], 64, together=True) == 2


def test_a_rehearsed_stage_finds_what_an_earlier_refresh_archived():
    task, found = toy_task(), []
    first, second = Toy().stages(task)

    def begin(run):
        found.append(run.archive["total"].shape)
        first.begin(run)

    assert list(Rehearsal(task, [second, dataclasses.replace(first, begin=begin)]).programs())
    assert found == [(len(task.pool), task.classes)]


def test_sizing_and_timing_a_stage_do_not_compile_it_again(monkeypatch, caplog):
    monkeypatch.setattr(memory, "device_bytes", lambda: 2**40)
    with jax.log_compiles():
        jaxossl.fit(**open_set(), **TOY, minutes=0.001)
    assert caplog.text.count("Finished XLA compilation of jit(chunk)") == 2


def test_a_prediction_with_extra_views_fits_and_is_the_same(model, squeezed):
    paf = dataclasses.replace(
        model, detector=Instability("instability", "features", "weak", 4, True)
    )
    assert_close(*squeezed(lambda: paf.predict(IMAGES)["unknown_score"]), 1e-4)


def test_pafs_score_takes_fewer_images_at_once_for_its_views(model, monkeypatch):
    sizes = []
    monkeypatch.setattr(memory, "halvings", lambda _, batch, together: sizes.append(batch) or 0)
    model.predict(IMAGES)
    detector = Instability("instability", "features", "weak", 7, True)
    dataclasses.replace(model, detector=detector).predict(IMAGES)
    assert sizes[1] == sizes[0] // 8


def test_an_analysis_fits_and_is_the_same(model, squeezed):
    tables = squeezed(lambda: theory.sample_table(model.logits, model.features, IMAGES[:50]))
    assert_close(*(table["jacobian_norm"] for table in tables), 1e-4)


def test_an_embedding_fits_and_is_the_same(pretrained, squeezed, tmp_path_factory, monkeypatch):
    def embed():
        monkeypatch.setenv("JAXOSSL_CACHE", str(tmp_path_factory.mktemp("cache")))
        return embed_source(open_source(IMAGES[:9], labeled=False), pretrained).images

    assert_close(*squeezed(embed), 1e-4)


@pytest.mark.parametrize("work", ["probe", "training", "embedding", "predict", "analyze"])
def test_running_out_of_memory_gives_one_clear_error(work, model, pretrained, monkeypatch):
    calls = {
        "probe": lambda: jaxossl.fit(**open_set(), **TOY, minutes=1),
        "training": lambda: jaxossl.fit(**open_set(), **TOY, steps=4),
        "embedding": lambda: embed_source(open_source(IMAGES, labeled=False), pretrained),
        "predict": lambda: model.predict(IMAGES),
        "analyze": lambda: theory.sample_table(model.logits, model.features, IMAGES),
    }
    monkeypatch.setattr(trainer, "compile_chunk", lambda learner: exhausted)
    if work == "predict":
        monkeypatch.setattr(jax, "device_put", exhausted)
    monkeypatch.setattr(jax.stages.Compiled, "__call__", exhausted)
    with pytest.raises(RunError, match=r"The device ran out of memory\. Stop other") as caught:
        calls[work]()
    assert ("batch_scale=0.5" in str(caught.value)) == (work in ("probe", "training"))


def test_other_errors_of_the_device_pass_unchanged():
    def broken(images, tile):
        raise jax.errors.JaxRuntimeError("INTERNAL: something else")

    with pytest.raises(jax.errors.JaxRuntimeError, match="something else"):
        map_batches(broken, IMAGES.__getitem__, np.arange(3))
