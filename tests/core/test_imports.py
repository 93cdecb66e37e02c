"""Imports point one way, as docs/architecture.md draws it."""

import ast
import graphlib
from pathlib import Path

import jaxossl

ROOT = Path(jaxossl.__file__).parent
# A part may import from its own line and from the lines above it.
LAYERS = [
    "errors lazy paths settings storage threads user_code vectors",
    "allocator process dispatch runtime hosts memory",
    "data demo",
    "augment calibration",
    "models",
    "scores",
    "theory",
    "training",
    "frozen",
    "methods catalog",
    "evaluation",
    "predictor review",
    "runs",
    "exchange studies",
    "api crosscheck",
    "cli __main__",
]
LAYER = {part: number for number, line in enumerate(LAYERS) for part in line.split()}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
    if path != ROOT / "__init__.py"
}


def imports_of(module):
    """The package's modules that it imports anywhere: in a function or for its annotations too."""
    names = []
    for node in ast.walk(ast.parse(MODULES[module].read_bytes())):
        if isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
    ours = [name.removeprefix("jaxossl.") for name in names if name.startswith("jaxossl.")]
    return {name if name in MODULES else name.rpartition(".")[0] for name in ours} - {""}


GRAPH = {module: imports_of(module) for module in MODULES}


def test_no_part_imports_from_a_later_one():
    def layer(module):
        return LAYER[module.partition(".")[0]]

    assert "models.wideresnet" in GRAPH["models.backbones"]
    assert [(a, b) for a in GRAPH for b in GRAPH[a] if layer(b) > layer(a)] == []


def test_no_modules_import_each_other():
    assert set(graphlib.TopologicalSorter(GRAPH).static_order()) == set(MODULES)
