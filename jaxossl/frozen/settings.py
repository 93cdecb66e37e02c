"""The frozen mode's settings."""

from dataclasses import dataclass

from jaxossl.errors import InputError

MAX_ANCHORS = 10_000


@dataclass(frozen=True, kw_only=True)
class FrozenSettings:
    """Settings of `fit_frozen`.

    Attributes:
        keep: The share of known images that the cutoff should keep.
        anchors: The most pool images to fit on; the rest are only scored. Memory grows with its
            square and time with its cube.
        folds: Of the cross-fitting, which scores each labeled image without its label.
        regression_c: scikit-learn's C for the regression, on features as spread as DINOv2's.
    """

    keep: float = 0.95
    anchors: int = 4000
    folds: int = 10
    regression_c: float = 100.0

    def __post_init__(self) -> None:
        for name, valid, wanted in (
            ("keep", 0 < self.keep < 1, "between 0 and 1"),
            ("anchors", 0 <= self.anchors <= MAX_ANCHORS, f"from 0 to {MAX_ANCHORS:,}"),
            ("folds", 2 <= self.folds <= 100, "from 2 to 100"),
            ("regression_c", 0 < self.regression_c < float("inf"), "above 0"),
        ):
            if not valid:
                raise InputError(f"{name} is {getattr(self, name)}. Give a number {wanted}.")
