"""From a study file to its runs."""

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from jaxossl import catalog
from jaxossl.errors import InputError
from jaxossl.runs.config import SHIPPED
from jaxossl.studies.study import _file_name, read_study

STUDY = {"config": "paf/mnist", "methods": ["supervised", "paf"], "images": 1000}


@pytest.fixture
def read(tmp_path):
    def read(overrides=None, **changes):
        (tmp_path / "study.yaml").write_text(yaml.safe_dump(STUDY | changes, sort_keys=False))
        return read_study(tmp_path / "study.yaml", overrides or {})

    return read


def test_the_runs_are_the_product_and_a_methods_own_axis_multiplies_only_it(read):
    vary = {"labels_per_class": [5, 20], "paf.gamma": [0.9, 1.1]}
    runs = read(mismatches=[0, 0.6], seeds=[3, 4], vary=vary)
    found = [
        (
            c.seed,
            c.protocol.mismatch,
            c.method,
            c.protocol.labels_per_class,
            c.settings.get("gamma"),
        )
        for _, c in runs
    ]
    assert found == [
        (seed, mismatch, method, labels, gamma)
        for seed in (3, 4)
        for mismatch in (0, 0.6)
        for method, gammas in (("supervised", [None]), ("paf", [0.9, 1.1]))
        for labels in (5, 20)
        for gamma in gammas
    ]
    last = runs[-1][0]
    assert (last.variant, last.setting) == ("paf gamma=1.1", "labels_per_class=20")
    assert last.folder == "paf-gamma-1.1_labels_per_class-20_m0.6_s4"


def test_a_variant_comes_before_the_command_line_and_that_before_the_file(read):
    variant = {"name": "no filter", "method": "PAF", "filter": False, "steps": 7, "rate": 0.3}
    overrides = {"steps": "paper", "seeds": [5], "paf.rate": 0.2}
    runs = read(overrides, methods=["supervised", "paf", variant], **{"paf.rate": 0.1})
    assert [(e.folder, c.steps, c.images, c.settings) for e, c in runs] == [
        ("supervised_m0.3_s5", "paper", None, {}),
        ("paf_m0.3_s5", "paper", None, {"rate": 0.2}),
        ("no-filter_m0.3_s5", 7, None, {"rate": 0.3, "filter": False}),
    ]


def test_a_config_beside_the_study_is_found(read, tmp_path):
    protocol = {"known_classes": 2, "labels_per_class": 3, "mismatch": 0.25}
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump({"protocol": protocol}))
    assert read(config="mine.yaml")[0][0].mismatch == 0.25


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"config": None}, "not a study"),
        ({"methods": ["paf", "pfa"]}, "Unknown method 'pfa'"),
        ({"methods": []}, "`methods` is an empty list"),
        ({"methods": [{"name": "x"}]}, "names no method"),
        ({"methods": ["paf", {"method": "paf", "filter": False}]}, "twice"),
        ({"methods": [{"method": "paf", "fliter": False}]}, "Did you mean 'filter'"),
        ({"seeds": [0, 0]}, "twice"),
        ({"seeds": [0, -1]}, "seed is -1"),
        ({"seed": 1}, r"Write `seeds: \[...\]`"),
        ({"mismatches": [0.3, 30]}, "mismatch is 30"),
        ({"backbone": "wrn-28"}, "Unknown backbone"),
        ({"steps": "paper"}, "each set the run's length"),
        ({"gamma": 1}, "runs of supervised: Unknown setting 'gamma'"),
        ({"vary": {"wad.rate": [1]}}, "Unknown method in wad.rate"),
        ({"vary": ["rate"]}, "`vary` is"),
        ({"vary": {"images": [1, 2]}}, "both set and under `vary`"),
        ({"vary": {"paf.threshold": [0.5, 2]}}, "threshold is 2"),
        ({"seeds": list(range(200)), "vary": {"rate": list(range(200))}}, "80,000 runs"),
    ],
)
def test_a_mistake_anywhere_is_refused(read, changes, message):
    with pytest.raises(InputError, match=message):
        read(**changes)


@given(st.text(min_size=1) | st.sampled_from(["..", "../x", "-rf", "a" * 300, ".hidden"]))
def test_any_name_gives_one_plain_visible_folder(text):
    name = _file_name(text)
    assert 0 < len(name) < 70 and name[0] not in ".-"
    assert name.isascii() and all(c.isalnum() or c in "._-" for c in name)
    assert name != _file_name(text + "é")


@pytest.mark.parametrize("name", sorted(path.stem for path in SHIPPED.glob("studies/*.yaml")))
def test_each_shipped_study_is_valid_and_has_the_baseline(name):
    runs = read_study(f"studies/{name}", {"seeds": [0]})
    assert runs[0][0].variant == "supervised"
    if name == "mnist":
        assert {(c.method, c.protocol.mismatch, c.images) for _, c in runs} == {
            (method, mismatch, 150_000) for method in catalog.METHODS for mismatch in (0.3, 0.6)
        }
    else:
        assert {(config.steps, config.recipe) for _, config in runs} == {("paper", "paper")}
    if name == "paf-ablations":
        assert len({config.build_method() for _, config in runs}) == len(runs) == 7


def methods_of(study):
    return {c.method: c.build_method() for _, c in read_study(f"studies/{study}", {"seeds": [0]})}


@pytest.mark.parametrize(
    ("study", "unknown"),
    [
        ("mnist", 10 - 6),
        ("paf-mnist", 10 - 6),
        ("paf-cifar10", 10 - 6),
        ("paf-cifar100", 100 - 50),
        ("paf-tiny-imagenet", 200 - 100),
        ("wad-cifar10", 10 - 2),
        ("wad-cifar100", 100 - 20),
        ("wad-cross-dataset", 668),
        ("wad-tiny-imagenet", 200 - 20),
    ],
)
def test_methods_that_must_be_told_the_unknown_classes_are(study, unknown):
    methods = methods_of(study).values()
    assert {m.novel_classes for m in methods if hasattr(m, "novel_classes")} == {unknown}


def test_the_study_of_cifar100_has_the_published_settings():
    methods = methods_of("paf-cifar100")
    assert not methods["paf"].muon and not methods["wad"].muon
    assert (methods["iomatch"].align, methods["iomatch"].weight_decay) == (True, 1e-3)
    assert methods["openmatch"].consistency_weight == 1


@pytest.mark.parametrize(
    "path",
    sorted(SHIPPED.glob("*match/cifar100-*.yaml")),
    ids=lambda p: f"{p.parent.name}/{p.stem}",
)
def test_every_cifar100_protocol_gives_a_method_the_same_settings(path):
    expected = methods_of("paf-cifar100")
    for _, config in read_study("studies/iomatch-cifar10", {"config": str(path), "seeds": [0]}):
        assert config.build_method() == expected[config.method]
