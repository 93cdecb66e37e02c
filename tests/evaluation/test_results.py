import base64
import csv
import dataclasses
import io
import json
import re
import tracemalloc
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

from jaxossl.calibration.cutoff import Cutoff
from jaxossl.data import read_table
from jaxossl.errors import InputError
from jaxossl.evaluation.metrics import MEASURES
from jaxossl.review import charts, results
from jaxossl.review.report import pool_verdict, write_report
from jaxossl.review.results import write_results
from jaxossl.review.summary import evaluation_summary, summary
from tests.evaluation import made

NOTHING = {"test": None, "share": None, "comparison": None, "held_out_accuracy": None}


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed((folder / "report.html").read_text(encoding="utf-8"))
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def all(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]


def test_the_files_hold_the_findings(tmp_path):
    findings = made.findings(pool=made.scored(np.arange(100) % 5, seed=2), steps=np.int64(7))
    metrics = write_results(tmp_path, findings)
    assert json.loads((tmp_path / "metrics.json").read_text()) == metrics
    assert metrics["pool"] == {
        "images": 100,
        "unknown_share": 0.38,
        "unknown_share_interval": [0.3, 0.52],
        "flagged": 0.4,
        "auroc": 1.0,
        "skipped": 0,
    }
    assert (metrics["steps"], metrics["labels_only"]["accuracy"]) == (7, 0.8)
    table = read_table(tmp_path / "pool.csv")
    assert list(table) == [
        "path",
        "label",
        "confidence",
        "unknown_score",
        "is_unknown",
        "p_correct",
    ]
    assert table["is_unknown"][:5] == ["false", "false", "false", "true", "true"]
    assert not (tmp_path / "skipped.csv").exists()
    page = Page(tmp_path)
    assert "About 38%" in page.text
    assert "100.0% with it and 80.0% from labels alone, on 30 test images" in page.text
    assert "Training, by step" not in page.text


def test_a_run_whose_page_failed_is_not_finished(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "write_page", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        write_results(tmp_path, made.findings())
    with pytest.raises(InputError, match=r"no metrics\.json, so it is not a finished run"):
        write_report(tmp_path)


@pytest.mark.parametrize("damage", ["{", "{}", "[]"])
def test_damaged_results_are_named(tmp_path, damage):
    write_results(tmp_path, made.findings())
    (tmp_path / "review.json").write_text(damage)
    with pytest.raises(InputError, match="from a copy"):
        write_report(tmp_path)


def test_the_page_is_rebuilt_alike_after_a_move(tmp_path):
    (first := tmp_path / "a" / "run").mkdir(parents=True)
    write_results(first, made.hostile_run(first))
    page = (first / "report.html").read_bytes()
    (first / "report.html").unlink()
    assert write_report(first.rename(tmp_path / "run")).read_bytes() == page


def test_names_stay_text(tmp_path):
    write_results(tmp_path, made.hostile_run(tmp_path))
    page = Page(tmp_path)
    assert not page.all("script")
    assert all(image["src"].startswith("data:image/") for image in page.all("img"))
    assert all(name in page.text for name in made.HOSTILE)
    assert "copies of 1 test image," in page.text
    assert "1 labeled image may be mislabeled" in page.text
    for name in ("pool.csv", "skipped.csv"):
        rows = csv.reader(io.StringIO((tmp_path / name).read_text(encoding="utf-8")))
        cells = [cell for row in rows for cell in row]
        assert "'=1+1" in cells
        assert not any(cell.startswith("=") for cell in cells)


def test_thumbnails_show_the_most_unknown_images(tmp_path):
    findings = made.findings()
    write_results(tmp_path, findings)
    shown = {int(tag["alt"].removeprefix("row ")): tag["src"] for tag in Page(tmp_path).all("img")}
    assert findings.pool.unknown_score.argmax() in shown
    assert [row % 5 for row in shown] in ([3] * 8 + [4] * 8, [4] * 8 + [3] * 8)
    for row, url in shown.items():
        pixels = Image.open(io.BytesIO(base64.b64decode(url.split(",")[1])))
        np.testing.assert_array_equal(pixels, findings.pool.images.images[row])


def test_the_histogram_counts_each_image_on_its_side_of_the_cutoff(tmp_path):
    findings = made.findings()
    findings.pool.unknown_score[:3] = [0.5, 0.501, np.inf]
    write_results(tmp_path, findings)
    counts = json.loads((tmp_path / "review.json").read_text())["histograms"]
    cut = counts["edges"].index(0.5)
    assert (sum(counts["kept"][:cut]), sum(counts["flagged"][cut:])) == (58, 42)


def test_curves_have_a_line_for_each_stage():
    entries = [(1, "a", 4.0), (2, "a", 2.0), (3, "b", np.inf), (4, "b", 0.0)]
    history = [{"step": step, "stage": stage, "loss": loss} for step, stage, loss in entries]
    chart = charts.curves(history)["loss"]
    assert chart.shapes == [("a", "25,0 50,50 50,50"), ("b", "100,100 100,100")]
    assert chart.y_ticks == [(0, "0"), (25, "1"), (50, "2"), (75, "3"), (100, "4")]


def identical(count):
    one = made.scored([4], seed=6, labeled=False)
    arrays = ("logits", "features", "unknown_score")
    many = made.scored([4] * count, labeled=False, images=one.images.images.repeat(count, axis=0))
    return dataclasses.replace(many, **{key: getattr(one, key).repeat(count, 0) for key in arrays})


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("threshold", [0.5, np.inf])
@pytest.mark.parametrize("count", [0, 1, 50])
def test_empty_one_image_and_identical_pools(tmp_path, count, threshold):
    pool = dataclasses.replace(identical(count), threshold=threshold)
    cutoff = Cutoff(threshold, "the pool's scores")
    metrics = write_results(tmp_path, made.findings(pool=pool, cutoff=cutoff, **NOTHING))
    assert metrics["test"] == dict.fromkeys(MEASURES)
    assert metrics["pool"]["flagged"] == (float(threshold < 1) if count else None)
    assert len(json.loads((tmp_path / "suggestions.json").read_text())) == min(count, 1)
    assert not re.search(r"\b(None|nan|inf)\b", Page(tmp_path).text + summary(metrics))


def test_two_hundred_classes_of_embeddings_with_undecodable_names(tmp_path):
    classes = (*(f"类 {number}" for number in range(199)), "caf\udce9")

    def embedded(kinds, seed):
        scored = made.scored(kinds, seed=seed, classes=classes)
        images = dataclasses.replace(scored.images, images=scored.features)
        return dataclasses.replace(scored, images=images)

    labeled, pool = embedded(np.arange(200), 1), embedded(np.arange(420) % 210, 2)
    write_results(tmp_path, made.findings(labeled=labeled, pool=pool, test=embedded([0, 201], 3)))
    page = Page(tmp_path)
    assert len(page.all("tr")) == 1 + 200 + 1
    assert "类 198" in page.text
    assert not page.all("img")
    assert re.search(r"Group 1 [^G]* row [24]\d\d ", page.text)


@pytest.mark.slow
def test_a_mapped_pool_is_never_held_in_memory(tmp_path):
    shape = (30_000, 64, 64, 3)
    np.memmap(tmp_path / "pixels", np.uint8, "w+", shape=shape).flush()
    pixels = np.memmap(tmp_path / "pixels", np.uint8, "r", shape=shape)
    findings = made.findings(
        labeled=made.scored([0, 1, 2], images=made.pictures(3, 1, size=64)),
        pool=made.scored(np.arange(30_000) % 5, images=pixels, labeled=False),
        test=made.scored([0, 3], images=made.pictures(2, 2, size=64)),
    )
    tracemalloc.start()
    write_results(tmp_path, findings)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < pixels.nbytes / 4


@pytest.mark.parametrize(
    ("ours", "count", "verdict"),
    [(0.85, 60, "unclear"), (0.85, 6000, "rose"), (0.75, 6000, "fell"), (0.8, 6000, "unclear")],
)
def test_the_pool_is_said_to_help_only_beyond_chance(ours, count, verdict):
    assert pool_verdict({"with_pool": ours, "accuracy": 0.8, "count": count}) == verdict


def test_summaries_are_aligned_and_set_the_labels_alone_beside_ours():
    metrics = results.run_metrics(made.findings())
    assert re.search(r"Test accuracy +100.0%  labels alone 80.0%", summary(metrics))
    assert re.search(r"unknown +38.0%  95% interval 30.0% to 52.0%", summary(metrics))
    assert re.search(r"FPR95 +0.0%", evaluation_summary(metrics["test"]))
    for text in (summary(metrics), evaluation_summary(metrics["test"])):
        assert len({line.index("%") for line in text.splitlines()}) == 1
    metrics["labels_only"] |= {"on": "cross-fitted labels", "with_pool": 0.9}
    assert re.search(
        r"Held-out accuracy +90.0%  on 20 labels; the pool adds \+10.0", summary(metrics)
    )
