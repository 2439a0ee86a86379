"""Threads for one call of a host routine, where the framework has none to lend."""

import os
import threading
from collections.abc import Callable


def cores() -> int:
    """The number of cores that the process may use, or `OMP_NUM_THREADS` if that is fewer."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limit = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return min(allowed, int(limit) or allowed) if limit.isdecimal() else allowed


def in_threads(count: int, work: Callable[[], None]) -> None:
    """Calls `work`, which raises nothing, on about that many threads at once. The caller's is one of them."""
    # A pool would not survive a fork, and would refuse work once the main thread has ended.
    threads = []
    try:
        for _ in range(1, count):
            threads.append(threading.Thread(target=work))
            threads[-1].start()
        work()
    finally:
        _wait_for(threads)


def _wait_for(threads: list[threading.Thread]) -> None:
    """They write into the caller's arrays, which an interrupt would free."""
    try:
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join()
    except KeyboardInterrupt:
        _wait_for(threads)
        raise
