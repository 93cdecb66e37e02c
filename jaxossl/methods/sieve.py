"""Sieve."""

from jaxossl.methods.supervised import Supervised as Sieve

__all__ = ["Sieve"]
