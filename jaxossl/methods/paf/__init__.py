"""PAF: perturbation-aware filtering."""

from jaxossl.methods.paf.method import Paf

__all__ = ["Paf"]
