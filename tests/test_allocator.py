"""Reading one of our datasets leaves the C allocator reusing the memory that a step frees."""

import os
import platform
import subprocess
import sys

import pytest

from tests.helpers import BACKEND

SCRIPT = """
import ctypes
import keras, numpy as np, keras_seqlab as ksl

model = keras.Sequential([keras.Input((None, 1)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
model.fit(ksl.data.BucketedDataset(np.ones((4, 2, 1)), np.ones((4, 2, 1)), batch_size=2), verbose=0)

class Counts(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in "a b c mapped e f g h i j".split()]

libc = ctypes.CDLL(None)
libc.mallinfo2.restype = Counts
before = libc.mallinfo2().mapped
blocks = [np.empty(24 << 20, "uint8") for _ in range(8)]
print(libc.mallinfo2().mapped - before)
"""


@pytest.mark.slow
@pytest.mark.skipif(BACKEND != "tensorflow", reason="only TensorFlow changes the allocator")
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="and only that of glibc")
@pytest.mark.parametrize("settings", [{}, {"MALLOC_MMAP_THRESHOLD_": "200000"}])
def test_a_tensor_gets_no_mapping_of_its_own_unless_the_user_asks(settings):
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], env=os.environ | settings, capture_output=True, text=True, check=True
    )
    assert (int(done.stdout.split()[-1]) > 0) == bool(settings)
