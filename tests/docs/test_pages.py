"""Each page's examples run in the order shown. Only their data, network and length are replaced."""

import functools
import re
import shlex
import sys
from pathlib import Path

import pytest

import jaxossl
from jaxossl import cli, crosscheck
from tests.core.test_imports import LAYERS
from tests.docs import toy

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
STEPS = 6
# All pages train at one size, so they share compiled programs.
TOY_RUN = f"backbone=small-8 image_size=8 steps={STEPS} batch_scale=0.125"
TOY_SPLIT = "labels_per_class=4 label_share=null pool_size=40"


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def commands(script):
    """The arguments of each jaxossl command, also where Slurm or a pipe surrounds it."""
    script = re.sub(r"#.*", "", script).replace("\\\n", " ").replace("$SLURM_ARRAY_TASK_ID", "0")
    return [shlex.split(line) for line in re.findall(r"\bjaxossl ([^|'\n]+)", script)]


def flags(settings):
    return [f"--set={setting}" for setting in settings.split()]


def at_toy_size(arguments):
    name, first = [*arguments, ""][:2]
    if name == "demo":  # it has no size to set, and tests/core runs it
        return [name, *arguments[1:], "--help"]
    if name == "import":
        return [*arguments, "--image-size", "8"]
    if name == "export" and arguments[-1].endswith(".npz"):
        return [*arguments, "--data", "cifar10.npz"]
    if name not in ("train", "sweep") or "--list" in arguments:
        return arguments
    arguments = shlex.split(re.sub(r"--minutes \S+|--set images=\S+", "", shlex.join(arguments)))
    if first.startswith("--"):  # the user's own photos, which need no training unless it says so
        has_network = "--method" in arguments
        return arguments + (flags(TOY_RUN) if has_network else [])
    config = Path(first).read_text("utf-8") if Path(first).is_file() else first
    data = ["--data", "mnist.npz" if "mnist" in config else "cifar10.npz"]
    one_run = ["--index", "0"] if name == "sweep" else []
    return arguments + data + one_run + flags(f"{TOY_RUN} {TOY_SPLIT}")


@pytest.fixture
def toy_world(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)  # no example may download
    monkeypatch.setattr("jaxossl.runs.probes.Evidence.favours_frozen", lambda *_: True)  # is quick
    toy.write_data()
    monkeypatch.setitem(sys.modules, "torchvision", toy.torchvision())
    fit, check = jaxossl.fit, crosscheck.crosscheck

    def short_fit(*data, **settings):
        if "steps" in settings:
            settings = {"backbone": "small-8", "batch_scale": 0.125, **settings, "steps": STEPS}
        return fit(*data, **settings)

    def short_check(**settings):
        size = {"depth": 10, "width": 1, "teacher_width": 4, "image_size": 8}
        return check(**settings | size, parts=["networks"])

    monkeypatch.setattr(jaxossl, "fit", short_fit)
    monkeypatch.setattr(crosscheck, "crosscheck", short_check)


@pytest.mark.slow
@pytest.mark.usefixtures("toy_world")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda p: p.stem)
def test_the_examples_run(page):
    for name, make in toy.GIVEN.get(page.name, {}).items():
        make(Path(name))
    steps, names = [], {}
    for language, text in blocks(page):
        if file := re.match(r"# (\S+\.(?:py|yaml))\n", text):
            Path(file[1]).write_text(text, "utf-8")
        elif language == "sh":
            steps += [functools.partial(run_command, arguments) for arguments in commands(text)]
        elif language == "python" and not text.startswith("--8<--"):  # examples/ has its own tests
            steps.append(functools.partial(exec, compile(text, page.name, "exec"), names))
    for step in steps:
        step()


def run_command(arguments):
    assert not cli.app(at_toy_size(arguments), standalone_mode=False)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_files_that_a_page_names_exist(page):
    text = page.read_text("utf-8")
    sources = re.findall(r"(?<![\w/.])((?:jaxossl|tests|benchmarks|examples)/[\w/.-]*[\w/])", text)
    links = re.findall(r"\]\((?!https?:)([^)#]+)", text)
    paths = [ROOT / name for name in sources] + [page.parent / name for name in links]
    assert [path for path in paths if not path.exists()] == []


def test_the_architecture_page_shows_the_layers_that_are_enforced():
    page = (ROOT / "docs" / "architecture.md").read_text("utf-8")
    rows = re.findall(r"^\| (`.*?) \|", page, re.MULTILINE)
    assert [set(re.findall(r"\w+", row)) for row in rows] == [set(line.split()) for line in LAYERS]
