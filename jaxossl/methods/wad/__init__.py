"""WAD: weight-aware distillation."""

from jaxossl.methods.wad.method import Wad, pseudo_labels

__all__ = ["Wad", "pseudo_labels"]
