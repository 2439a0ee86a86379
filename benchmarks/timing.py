"""Times contenders in turn, so that a change in the machine's speed hits them all alike."""

import dataclasses
import statistics
import time
from collections.abc import Callable
from typing import TypeVar

Step = Callable[[], object]
Name = TypeVar("Name")


@dataclasses.dataclass
class Timing:
    """Seconds for a contender's first call, which compiles, and for each later one."""

    first: float
    later: list[float] = dataclasses.field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.later)

    @property
    def spread(self) -> float:
        """Half the interquartile range, as a share of the median."""
        low, _, high = statistics.quantiles(self.later, n=4)
        return (high - low) / 2 / self.median


def seconds(step: Step) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def interleave(steps: dict[Name, Step], rounds: int) -> dict[Name, Timing]:
    timings = {name: Timing(seconds(step)) for name, step in steps.items()}
    for step in steps.values():
        step()  # the second call may still allocate or retrace
    for _ in range(rounds):
        for name, step in steps.items():
            timings[name].later.append(seconds(step))
    return timings
