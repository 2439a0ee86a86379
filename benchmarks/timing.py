"""Times contenders in turn, so that a change in the machine's speed hits them all alike."""

import ctypes
import dataclasses
import gc
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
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


def peak_megabytes(step: Step) -> float:
    """How far one call raises the process's resident memory. NaN where the system is not Linux."""
    if sys.platform != "linux":
        return float("nan")

    def read(field: str) -> float:
        return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024

    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or the call would hide in memory that earlier ones freed
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = read("VmRSS")
    step()
    return read("VmHWM") - before
