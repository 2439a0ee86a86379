"""Lets glibc reuse freed tensors again, after TensorFlow has told it to hand each back to the system."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_LARGEST_REUSED = 32 << 20  # bytes, the most that glibc allows
_USERS_SETTINGS = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "GLIBC_TUNABLES")

_libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def after_opening_a_dataset() -> None:
    # TensorFlow's first dataset from a generator sets the trim threshold to 128 kB, which also stops glibc
    # from raising either threshold by itself. Every step then faults in fresh pages for its tensors.
    if _libc is not None and os.environ.keys().isdisjoint(_USERS_SETTINGS):
        _libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_REUSED)
        _libc.mallopt(_M_TRIM_THRESHOLD, 8 * _LARGEST_REUSED)
