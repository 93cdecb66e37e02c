"""Tables from made-up results, against NumPy."""

import csv
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import yaml
from markdown_it import MarkdownIt
from PIL import Image

from jaxossl.errors import InputError
from jaxossl.runs.folder import as_mapping, write_record
from jaxossl.studies import tables
from jaxossl.studies.manifest import read_manifest, write_manifest
from jaxossl.studies.report import _caption, plot, write_study_report
from jaxossl.studies.results import read_results
from jaxossl.studies.study import read_study
from jaxossl.studies.summary import summarise

NASTY = '=HYPERLINK("x") | <b>*[a](b)*</b> \\input{/etc} $\\bad$ 5% & #_^~`c`'
VARIANTS = ["supervised", "paf", NASTY]
ACCURACY = np.random.default_rng(0).uniform(0.5, 1, (3, 2, 3))  # variant, mismatch, seed


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    out = tmp_path_factory.mktemp("study")
    methods = ["supervised", "paf", {"name": NASTY, "method": "paf", "filter": False}]
    settings = {"methods": methods, "seeds": [0, 1, 2], "images": 1000}
    setup = {"arithmetic": "float32", "chosen": ["steps"], "paper_schedule": False}
    runs = read_study("studies/mnist", settings)
    write_manifest(out, [entry for entry, _ in runs])
    for entry, config in runs:
        (folder := out / entry.folder).mkdir()
        about = {"split": {"pool": f"{entry.mismatch} {entry.seed}"}, "devices": "1 × cpu"}
        values = as_mapping(replace(config, steps=10))
        write_record(folder, values, **about, **setup)
        accuracy = ACCURACY[VARIANTS.index(entry.variant), int(entry.mismatch > 0.5), entry.seed]
        test = {"accuracy": accuracy, "auroc": accuracy / 2, "open_accuracy": 0.5, "fpr95": 0.1}
        metrics = {"test": test, "pool": {"auroc": None}, "seconds": 60 * entry.seed + 1}
        (folder / "metrics.json").write_text(json.dumps(metrics))
    return out


@pytest.fixture
def study(made, tmp_path):
    return shutil.copytree(made, tmp_path / "study")


def edit(folder, about=(), **values):
    record = yaml.safe_load((folder / "config.yaml").read_bytes()) | values
    record["run"].update(about)
    (folder / "config.yaml").write_text(yaml.safe_dump(record, sort_keys=False))


def test_the_files_hold_means_spreads_and_paired_differences(study):
    text = write_study_report(study)
    with (study / "report.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["variant"] for row in rows] == ["supervised", "paf", f"'{NASTY}"] * 2
    for number, row in enumerate(rows):
        values, alone = ACCURACY[[number % 3, 0], number // 3]
        expected = {"accuracy_mean": values.mean(), "auroc_std": values.std(ddof=1) / 2}
        expected |= {"seconds_mean": 61, "runs": 3, "accuracy_pairs": 3 * bool(number % 3)}
        if number % 3:
            gains = values - alone
            expected["accuracy_difference_mean"] = gains.mean()
            expected["accuracy_difference_std"] = gains.std(ddof=1)
            assert (
                f"{100 * gains.mean():+.1f} ± {100 * gains.std(ddof=1):.1f}".replace("-", "−")
                in text
            )
        assert {key: float(row[key]) for key in expected} == pytest.approx(expected)
    assert "Warning" not in text and "Pool AUROC" not in text and "Budget: 1,000 images" in text
    assert text.count("0:01:01") == 6 and text == (study / "report.md").read_text("utf-8")
    assert len((study / "runs.csv").read_text().splitlines()) == 1 + 18
    with Image.open(study / "report.png") as image:
        assert image.width > 1000


def test_the_plot_draws_each_variants_means_against_mismatch(made):
    figure = plot(summarise(read_results(made)), "supervised")
    assert [text.get_text() for text in figure.legends[0].get_texts()] == VARIANTS
    for bars, accuracy in zip(figure.axes[0].containers, ACCURACY, strict=True):
        np.testing.assert_allclose(
            bars.lines[0].get_xydata().T, [[0.3, 0.6], 100 * accuracy.mean(1)]
        )


def test_users_text_stays_text_in_markdown():
    text = tables.markdown({"Method": [NASTY, "two\nlines"], "Runs": ["1", "1"]}, NASTY, [NASTY])
    tokens = MarkdownIt("commonmark").enable("table").parse(text)
    inline = [child for token in tokens for child in token.children or () if child.content]
    assert {child.type for child in inline} == {"text"}
    assert [child.content.strip() for child in inline] == [
        *("Method", "Runs", NASTY, "1", "two lines", "1"),
        *(NASTY, "Warning.", NASTY),
    ]


def test_users_text_stays_text_in_latex():
    name = "[1]\\input{x} $^^5c~ 5% a&b #_\n\nz"
    lines = tables.latex({"Method": [name], "Δ Accuracy": ["−1.0 ± 2.0"]}, "", [name]).splitlines()
    escaped = (
        r"{[}1{]}\textbackslash{}input\{x\} \$\textasciicircum{}\textasciicircum{}5c"
        r"\textasciitilde{} 5\% a\&b \#\_  z"
    )
    assert lines[0] == r"\begin{tabular}{lr}" and all(line.isascii() for line in lines)
    assert lines[4] == escaped + r" &  $-$1.0 $\pm$ 2.0 \\"
    assert lines[-1] == r"\textbf{Warning.} " + escaped


def test_missing_runs_are_flagged_and_only_matching_runs_are_paired(study):
    shutil.rmtree(study / "supervised_m0.3_s0")
    (study / "paf_m0.6_s0" / "metrics.json").unlink()
    (study / "paf_m0.6_s1" / "metrics.json").write_text("{")
    edit(study / "paf_m0.3_s1", about={"split": {"pool": "other"}})
    results = read_results(study)
    assert results.warnings == [
        "Missing, never started or failed at once: supervised_m0.3_s0.",
        "Missing, begun but not finished: paf_m0.6_s0.",
        "Missing, damaged or of another format: paf_m0.6_s1.",
        "Other split than supervised_m0.3_s1: paf_m0.3_s1.",
    ]
    rows = summarise(results)
    assert rows[1].gains["accuracy"].mean == pytest.approx(ACCURACY[1, 0, 2] - ACCURACY[0, 0, 2])
    columns = tables.readable(rows)
    assert columns["Runs"] == ["2 of 3", "3", "3", "3", "1 of 3", "3"]
    assert columns["Δ Accuracy"][1].endswith("(n=1)") and "±" not in columns["Accuracy"][4]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"backbone": "wrn-28-2"}, "backbone than supervised_m0.3_s0 (wrn-28-2, not small-16)"),
        ({"recipe": None}, "(each method's default, not the same for all methods)"),
        ({"images": 2000}, "(2,000 images, not 1,000 images)"),
        ({"about": {"paper_schedule": True}}, "(the paper's schedule, not 1,000 images)"),
        ({"about": {"versions": {"jax": "0.1"}}}, "(jax 0.1, not jaxossl"),
        ({"about": {"devices": "4 × H100"}}, "(4 × H100, not 1 × cpu)"),
        ({"about": {"arithmetic": "bfloat16"}}, "(bfloat16, not float32)"),
        ({"settings": {"paf": {"rate": 1}}}, "Other settings than paf_m0.3_s0"),
    ],
)
def test_an_unlike_run_is_flagged(study, changes, words):
    edit(study / "paf_m0.6_s2", **changes)
    [warning] = read_results(study).warnings
    assert words in warning and warning.endswith(": paf_m0.6_s2.")


@pytest.mark.parametrize(
    ("recipe", "optimizers", "chosen", "words"),
    [
        ("shared", ["muon"], [], "the same for all methods. Optimiser: muon."),
        ("paper", ["sgd", "method"], ["optimizer"], "each paper's. Optimiser: each paper's."),
        ("paper", ["muon"], [], "each paper's. Optimiser: muon."),
        (None, ["method"], [], "each method's default. Optimiser: each method's default."),
    ],
)
def test_the_table_says_whose_views_and_optimiser_it_compares(
    made, tmp_path, recipe, optimizers, chosen, words
):
    for name, optimizer in {"supervised": optimizers[0], "paf": optimizers[-1]}.items():
        run = shutil.copytree(made / f"{name}_m0.3_s0", tmp_path / name)
        edit(run, {"chosen": ["steps", *chosen]}, recipe=recipe, optimizer=optimizer)
    results = read_results(tmp_path)
    assert f"Views: {words}" in _caption(results) and not results.warnings


def test_a_folder_of_single_runs_needs_no_manifest(made, tmp_path):
    with pytest.raises(InputError, match="holds no runs"):
        read_results(tmp_path)
    for name, run in {"a": "supervised", "b": "paf", "c": "paf"}.items():
        shutil.copytree(made / f"{run}_m0.3_s1", tmp_path / name)
    results = read_results(tmp_path)
    assert results.warnings == ["One seed counts more than once: b, c."]
    gain = summarise(results)[1].gains["accuracy"].mean
    assert gain == pytest.approx(ACCURACY[1, 0, 1] - ACCURACY[0, 0, 1])


def test_a_study_with_no_finished_run_still_has_a_report(made, tmp_path):
    shutil.copy(made / "study.json", tmp_path)
    text = write_study_report(tmp_path)
    assert text.count("0 of 3") == 6 and "and 12 more" in text


def test_a_later_smaller_sweep_keeps_the_runs_that_exist(study):
    entries = read_manifest(study)
    shutil.rmtree(study / entries[0].folder)
    write_manifest(study, entries[-1:])
    assert read_manifest(study) == [entries[-1], *entries[1:-1]]
