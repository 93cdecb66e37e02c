"""The methods by name. Listing them imports no JAX."""

import importlib
from typing import Any

from jaxossl.errors import unknown_name
from jaxossl.user_code import from_file

DEFAULT = "sieve"
LABELS_ONLY = "supervised"  # the rival that shows what a pool gained
# name: (module in jaxossl.methods and class, summary)
METHODS = {
    "sieve": (
        "sieve.Sieve",
        "The default: self-training behind a filter fitted to held-out labels",
    ),
    "paf": ("paf.Paf", "Perturbation-aware filtering (Han and Jiang, 2026)"),
    "wad": ("wad.Wad", "Weight-aware distillation from a contrastive teacher (Du et al., 2023)"),
    "supervised": ("supervised.Supervised", "The labeled images alone"),
    "pseudolabel": ("pseudolabel.PseudoLabel", "Confident guesses as targets (Lee, 2013)"),
    "fixmatch": ("fixmatch.FixMatch", "A weak view labels a strong one (Sohn et al., 2020)"),
    "uda": ("uda.Uda", "A weak view gives a strong one a soft target (Xie et al., 2020)"),
    "uasd": ("uasd.Uasd", "Distillation from averaged predictions (Chen et al., 2020)"),
    "ds3l": ("ds3l.Ds3l", "Consistency under learned weights (Guo et al., 2020)"),
    "ccssl": ("ccssl.Ccssl", "FixMatch with a class-aware contrastive loss (Yang et al., 2022)"),
    "t2t": ("t2t.T2t", "UDA behind an image-to-class matching head (Huang et al., 2021)"),
    "t2t-no-pretrain": ("t2t.T2tNoPretrain", "T2T without its first stage"),
    "orca": ("orca.Orca", "Extra outputs that cluster the novel classes (Cao et al., 2022)"),
    "orca-no-pretrain": ("orca.OrcaNoPretrain", "ORCA without SimCLR, all layers trained"),
    "openmatch": ("openmatch.OpenMatch", "FixMatch behind one-vs-all heads (Saito et al., 2021)"),
    "iomatch": ("iomatch.IoMatch", "Soft targets with one unknown class (Li et al., 2023)"),
    "osp": ("osp.Osp", "T2T with unknown images' semantics pruned away (Wang et al., 2023)"),
    "prosub": ("prosub.ProSub", "FixMatch behind the classes' subspace (Wallin et al., 2024)"),
    "scomatch": ("scomatch.ScoMatch", "Self-training with one unknown class (Wang et al., 2024)"),
    "bdmatch": ("bdmatch.BdMatch", "Balanced binary tasks, one a class (Hang and Zhang, 2024)"),
    "openldn": ("openldn.OpenLdn", "Discovers novel classes, then UDA (Rizve et al., 2022)"),
    "opencos": ("opencos.OpenCos", "FixMatch behind SimCLR's prototypes (Park et al., 2021)"),
    "csi": ("csi.Csi", "Pseudo-Label behind CSI's novelty score (Tack et al., 2020)"),
}
# For `recipe=paper`: the published values of the settings whose defaults suit short runs instead.
PAPER_SETTINGS: dict[str, dict[str, Any]] = {
    "paf": {"muon": False, "glyph_views": False},
    "wad": {"muon": False, "views": "paper", "batch_size": 32, "average": 0, "warm_start": False},
    "supervised": {"strong_views": False},
}


def method_class(name: str) -> Any:
    """The class for a name of `METHODS`, or for `my_file.py:MyMethod`."""
    from jaxossl.methods import Method

    if ":" in name:
        return from_file(name, Method, "jaxossl.methods.Method")
    if name not in METHODS:
        raise unknown_name("method", name, METHODS)
    module, attribute = METHODS[name][0].split(".")
    return getattr(importlib.import_module(f"jaxossl.methods.{module}"), attribute)


def name_of(cls: type) -> str | None:
    """The name of a class in `METHODS`. A user's subclass of one has none."""
    alike = (name for name, (path, _) in METHODS.items() if path.endswith(f".{cls.__name__}"))
    return next((name for name in alike if method_class(name) is cls), None)


def has_frozen_form(cls: type) -> bool:
    """The frozen mode runs none of a method's code, so a subclass does not inherit the claim."""
    return bool(vars(cls).get("has_frozen_form"))


def frozen_methods() -> list[str]:
    """For messages. It imports every method."""
    return [name for name in METHODS if has_frozen_form(method_class(name))]
