"""How a run's steps are divided among stages, and a stage's among rounds."""

import bisect
from collections.abc import Sequence

import numpy as np

from jaxossl.errors import InputError
from jaxossl.training.stage import Stage

# A round scans at most this many images for each one that it trains on. A scanned image costs about
# a third of a trained one, so scanning takes a seventh of the run's time.
SCANNED_PER_TRAINED = 0.5
SMALLEST_SCAN = 2048


def stage_steps(stages: Sequence[Stage], steps: int) -> list[int]:
    """Steps for each stage, by its share but at least its floor. They add up to `steps`."""
    if steps < len(stages):
        raise InputError(
            f"steps={steps}, but the method has {len(stages)} stages. Give more steps."
        )
    shares = np.array([stage.share for stage in stages], float)
    floors = np.array([stage.floor for stage in stages], float)
    # A run that is too short for the floors shrinks them all, down to one step each.
    floors = 1 + (floors - 1) * min(1, (steps - len(stages)) / max(1, (floors - 1).sum()))
    wanted = steps * shares / shares.sum()
    surplus = np.maximum(wanted - floors, 0)
    lengths = floors + surplus * (steps - floors.sum()) / max(surplus.sum(), 1e-9)
    lengths = np.minimum(lengths, [stage.ceiling for stage in stages])
    lengths[0] += steps - lengths.sum()
    return np.diff(np.floor(lengths.cumsum() + 0.5), prepend=0).astype(int).tolist()


def images_per_step(stages: Sequence[Stage]) -> float:
    sizes = [stage.images_per_step for stage in stages]
    return float(np.average(sizes, weights=[stage.share for stage in stages]))


def steps_for_images(stages: Sequence[Stage], images: int) -> int:
    """The fewest steps that train on `images`, given the stages' floors and ceilings."""

    def trained(steps: int) -> int:
        return int(np.dot(stage_steps(stages, steps), [stage.images_per_step for stage in stages]))

    return len(stages) + bisect.bisect_left(range(len(stages), images), images, key=trained)


def round_starts(stage: Stage, steps: int) -> list[int]:
    """The steps before which the stage refreshes."""
    if stage.refresh is None:
        return []
    wanted = max(stage.rounds, steps // (stage.longest_round or steps))
    rounds = max(1, min(wanted, steps // stage.shortest_round))
    return [steps * index // rounds for index in range(rounds)]


def scan_size(stage: Stage, steps: int) -> int:
    """The most pool images that one round should scan."""
    trained = steps * stage.images_per_step / max(1, len(round_starts(stage, steps)))
    return max(SMALLEST_SCAN, int(SCANNED_PER_TRAINED * trained))
