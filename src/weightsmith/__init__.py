"""Weightsmith takes a trained model from a checkpoint to something small, and shows what each step cost.

The names in `__all__` are the public interface. Each is imported on first use, so that the command starts
quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from weightsmith import golomb as golomb
    from weightsmith.batch.running import run_batch as run_batch
    from weightsmith.codecs.arrays import decode as decode
    from weightsmith.core.checkpoint import Checkpoint as Checkpoint
    from weightsmith.core.errors import CheckError as CheckError
    from weightsmith.core.errors import UsageError as UsageError
    from weightsmith.core.errors import WeightsmithError as WeightsmithError
    from weightsmith.core.tensor import Tensor as Tensor
    from weightsmith.jobs.calibrate import calibrate as calibrate
    from weightsmith.jobs.compare import compare as compare
    from weightsmith.jobs.convert import convert as convert
    from weightsmith.jobs.encode import encode as encode
    from weightsmith.jobs.export import export as export
    from weightsmith.jobs.inspect import inspect as inspect
    from weightsmith.jobs.loading import load as load
    from weightsmith.jobs.loading import open as open
    from weightsmith.jobs.pack import pack as pack
    from weightsmith.jobs.prune import prune as prune
    from weightsmith.jobs.quantize import quantize as quantize
    from weightsmith.jobs.saving import save as save
    from weightsmith.jobs.survey import survey as survey
    from weightsmith.jobs.unpack import unpack as unpack
    from weightsmith.jobs.verify import verify as verify

_MODULES = {
    "Checkpoint": "core.checkpoint",
    "Tensor": "core.tensor",
    "WeightsmithError": "core.errors",
    "UsageError": "core.errors",
    "CheckError": "core.errors",
    "open": "jobs.loading",
    "load": "jobs.loading",
    "save": "jobs.saving",
    "encode": "jobs.encode",
    "decode": "codecs.arrays",
    "pack": "jobs.pack",
    "unpack": "jobs.unpack",
    "verify": "jobs.verify",
    "inspect": "jobs.inspect",
    "convert": "jobs.convert",
    "compare": "jobs.compare",
    "quantize": "jobs.quantize",
    "survey": "jobs.survey",
    "prune": "jobs.prune",
    "calibrate": "jobs.calibrate",
    "export": "jobs.export",
    "run_batch": "batch.running",
}
__all__ = sorted([*_MODULES, "golomb"])


def __getattr__(name: str) -> object:
    if name == "golomb":
        return import_module("weightsmith.golomb")
    if name not in _MODULES:
        raise AttributeError(f"module 'weightsmith' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"weightsmith.{_MODULES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return list(__all__)
