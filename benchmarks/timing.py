"""Times implementations in turn, so that a change in the machine's speed hits them all alike."""

import ctypes
import dataclasses
import functools
import gc
import multiprocessing
import re
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

Step = Callable[[], object]
Name = TypeVar("Name")

PAUSE = 0.05  # seconds before a turn, for the last implementation's threads to stop spinning
TURN = 0.1  # seconds for which a short step is repeated
# Several frameworks share a GPU, and each would otherwise reserve all of its memory.
SHARED_GPU = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}


@dataclasses.dataclass
class Timing:
    """Seconds for an implementation's first call, which compiles, and for each later one."""

    first: float
    later: list[float] = dataclasses.field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.later)

    @property
    def spread(self) -> float:
        """Half the interquartile range, as a fraction of the median."""
        low, _, high = statistics.quantiles(self.later, n=4)
        return (high - low) / 2 / self.median


class Apart:
    """The step `make(*arguments)`, which is made, run and measured in another process."""

    _steps: dict[int, Step] = {}  # noqa: RUF012  that process's own

    def __init__(self, make: Callable[..., Step], *arguments: Any) -> None:
        self._process().submit(self._keep, id(self), make, arguments).result()

    def __call__(self, measure: Callable[..., float] | None = None, *arguments: Any) -> float:
        return self._process().submit(self._measure, id(self), measure or seconds, arguments).result()

    @staticmethod
    @functools.cache
    def _process() -> ProcessPoolExecutor:
        return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    @classmethod
    def _keep(cls, key: int, make: Callable[..., Step], arguments: tuple) -> None:
        cls._steps[key] = make(*arguments)

    @classmethod
    def _measure(cls, key: int, measure: Callable[..., float], arguments: tuple) -> float:
        return measure(cls._steps[key], *arguments)


def seconds(step: Step, calls: int = 1) -> float:
    """The mean time of a call."""
    if isinstance(step, Apart):
        return step(seconds, calls)
    start = time.perf_counter()
    for _ in range(calls):
        step()
    return (time.perf_counter() - start) / calls


def interleave(steps: dict[Name, Step], rounds: int) -> dict[Name, Timing]:
    timings = {name: Timing(seconds(step)) for name, step in steps.items()}
    # The second call may still allocate or retrace, so it only tells how many calls make a turn.
    calls = {name: max(1, round(TURN / seconds(step))) for name, step in steps.items()}
    for _ in range(rounds):
        for name, step in steps.items():
            time.sleep(PAUSE)
            timings[name].later.append(seconds(step, calls[name]))
    return timings


def peak_megabytes(step: Step) -> float:
    """How far one call raises the process's resident memory. NaN where the system is not Linux."""
    if isinstance(step, Apart):
        return step(peak_megabytes)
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
