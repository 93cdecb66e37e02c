"""How much of a pool is unknown."""

from dataclasses import dataclass

from jaxossl.storage import storable


@storable
@dataclass(frozen=True)
class Share:
    """The unknown share of a pool, with its 95% interval."""

    estimate: float
    low: float
    high: float
