import pytest

from tests.helpers import BACKEND, compiling


@pytest.fixture(params=[False, pytest.param(True, marks=pytest.mark.slow)] if BACKEND == "torch" else [True])
def jit_compile(request):
    """True. Only on PyTorch, where compiling any model takes a quarter of a minute, is that a slow test."""
    with compiling(generate_code=False):
        yield request.param
