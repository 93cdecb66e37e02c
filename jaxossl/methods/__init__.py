"""One file a method, and what a new method is written with."""

from jaxossl.methods.base import Method, Verdict
from jaxossl.methods.rounds import Round, Task
from jaxossl.methods.stage import Batch, Memory, Net, Stage, Stream, Terms

__all__ = [
    "Batch",
    "Memory",
    "Method",
    "Net",
    "Round",
    "Stage",
    "Stream",
    "Task",
    "Terms",
    "Verdict",
]
