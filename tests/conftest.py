import os
from importlib import metadata
from pathlib import Path

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# On tiny shapes, optimizing the machine code takes far longer than running it.
if not os.environ.get("SEQLAB_OPTIMIZE"):
    os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_backend_optimization_level=0"
    # The older code generator is quicker too. Later releases of XLA, as in TensorFlow, abort on this flag.
    if os.environ.get("KERAS_BACKEND") == "jax" and metadata.version("jaxlib").startswith("0.10."):
        os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"

import keras

from keras_seqlab.layers import use_kernels
from tests.helpers import compiling


@pytest.fixture(autouse=True)
def _seeded():
    keras.utils.set_random_seed(0)


@pytest.fixture
def with_kernels():
    """Whatever SEQLAB_KERNELS says."""
    with use_kernels("auto"):
        yield


@pytest.fixture
def without_kernels():
    with use_kernels(False):
        yield


@pytest.fixture(scope="session")
def data_dir():
    """The folder of public data sets, which are no part of this project."""
    if not os.environ.get("SEQLAB_DATA"):
        pytest.skip("SEQLAB_DATA names no folder of public data")
    return Path(os.environ["SEQLAB_DATA"])


@pytest.fixture
def compiler():
    """For tests of `jit_compile=True`."""
    with compiling(generate_code=False):
        yield
