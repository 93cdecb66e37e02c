"""How much of a pool is unknown."""

from dataclasses import astuple, dataclass

from jaxossl.storage import storable


@storable
@dataclass(frozen=True)
class Share:
    """The unknown share of a pool, with its 95% interval."""

    estimate: float
    low: float
    high: float

    def with_blanks(self, blank: float) -> "Share":
        """Of the whole pool, where this leaves out the part `blank`, which is all unknown."""
        return Share(*(blank + (1 - blank) * share for share in astuple(self)))
