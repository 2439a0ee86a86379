"""The driver's two passes, compiled on first use and kept on disk."""

import contextlib
import functools
import hashlib
from collections.abc import Callable
from importlib import resources

from numba import config, njit, types, version_info

from keras_seqlab.layers.recurrent.kernels import driver

# Numba's cache notices a change in a function's own file only, so the function's name vouches for the others.
_SOURCES = (resources.files(__package__) / f"{name}.py" for name in ("vectors", "products", "cells"))
_DIGEST = hashlib.sha256(b"".join(file.read_bytes() for file in _SOURCES)).hexdigest()[:12]
_READ, _WRITTEN = (types.Array(types.float32, 3, "C", readonly=readonly) for readonly in (True, False))
_SHARED = (types.intp, types.boolean, types.intp, types.intp[::1], types.Array(types.boolean, 2, "C", True))


def obstacle() -> str | None:
    if version_info.short < (0, 61):
        return "Numba is older than 0.61: install the extra `keras-seqlab[fast]`"
    return "NUMBA_DISABLE_JIT is set" if config.DISABLE_JIT else None


@functools.cache
def forward() -> Callable:
    return _compiled(driver.forward, *[_READ] * 7, _WRITTEN, _WRITTEN.copy(ndim=4), _WRITTEN)


@functools.cache
def backward() -> Callable:
    return _compiled(driver.backward, *[_READ] * 7, _READ.copy(ndim=4), _WRITTEN, _WRITTEN)


def _compiled(function: Callable, *arguments: types.Type) -> Callable:
    function.__qualname__ = f"{function.__name__}_{_DIGEST}"
    dispatcher = njit(nogil=True, error_model="numpy")(function)
    with contextlib.suppress(RuntimeError):  # neither the package's folder nor the user's cache is writable
        dispatcher.enable_caching()
    dispatcher.compile((*_SHARED, *arguments))
    dispatcher.disable_compile()
    return dispatcher
