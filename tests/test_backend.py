"""Each framework's file holds what `_default` leaves open, with the same signatures."""

import importlib
import inspect

from keras_seqlab import _backend
from keras_seqlab._backend import _default
from tests.helpers import BACKEND


def test_the_framework_keeps_the_contract_and_adds_nothing_to_it():
    own = {
        name: function
        for name, function in vars(importlib.import_module(f"keras_seqlab._backend._{BACKEND}")).items()
        if name[0] != "_"
        and getattr(function, "__module__", "").startswith(f"{_backend.__name__}._{BACKEND}")
        and (name in vars(_default) or function.__module__.endswith(f"._{BACKEND}"))
    }
    for name, function in own.items():
        assert inspect.signature(function).parameters == inspect.signature(vars(_default)[name]).parameters
        assert getattr(_backend, name) is function
    functions = inspect.getmembers(_default, inspect.isfunction)
    required = {name for name, function in functions if "NotImplementedError" in function.__code__.co_names}
    assert {"scan", "vjp"} <= required <= own.keys()
