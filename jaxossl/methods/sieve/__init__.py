"""Sieve, the default method. Predicting needs only its detector, so the rest loads on first use."""

from typing import TYPE_CHECKING

from jaxossl import lazy

if TYPE_CHECKING:
    from jaxossl.methods.sieve.method import Sieve

__all__ = ["Sieve"]
__getattr__ = lazy.exports(__name__, Sieve="method")
