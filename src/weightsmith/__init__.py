"""Weightsmith takes a trained model from a checkpoint to something small, and shows what each step cost.

The public names are those in __init__.pyi. Each is imported on first use, so that the command starts quickly.
"""

from types import FunctionType

import lazy_loader

from weightsmith.core.errors import system_errors_explained

_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    value = _load(name)
    if isinstance(value, FunctionType):
        value = system_errors_explained()(value)
        value.__module__ = __name__  # where pickle is to look for it
    globals()[name] = value
    return value
