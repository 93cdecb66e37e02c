"""The methods, each in a file or folder of its own, and the classes for writing a new one."""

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
