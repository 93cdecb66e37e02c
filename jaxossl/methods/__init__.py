"""One file a method, and what a new method is written with."""

from jaxossl.training.method import Method, Verdict
from jaxossl.training.rounds import Memory, Round, Task
from jaxossl.training.stage import Batch, Net, Stage, Stream, Terms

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
