"""The frozen mode's settings."""

from dataclasses import dataclass
from typing import Annotated

from jaxossl.calibration.cutoff import KEEP
from jaxossl.settings import Positive, check_fields


@dataclass(frozen=True, kw_only=True)
class FrozenSettings:
    """Settings of `fit_frozen`.

    Attributes:
        keep: The share of known images that the cutoff should keep.
        anchors: The most pool images to fit on. The rest are only scored. Memory grows with its
            square and time with its cube.
        folds: Of the cross-fitting, which scores each labeled image without its label.
        regression_c: scikit-learn's C for the regression, on features as spread as DINOv2's.
    """

    keep: Annotated[float, "between 0 and 1", lambda share: 0 < share < 1] = KEEP
    anchors: Annotated[int, "a whole number from 0 to 10,000", lambda n: 0 <= n <= 10_000] = 4000
    folds: Annotated[int, "a whole number from 2 to 100", lambda n: 2 <= n <= 100] = 5
    regression_c: Positive = 100.0

    def __post_init__(self) -> None:
        check_fields(self)
