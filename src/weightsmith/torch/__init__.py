"""Live torch modules: freezing, profiling and export. Needs the `torch` extra.

The names in `__all__` are the public interface. Each is imported on first use, so that freezing a model does
not need what exporting one does.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from weightsmith.core.extras import require_extra

require_extra("torch", "weightsmith.torch")

if TYPE_CHECKING:
    from weightsmith.torch.calibration import calibrate
    from weightsmith.torch.export import custom_operator, export_onnx
    from weightsmith.torch.freezing import freeze
    from weightsmith.torch.pretrained import from_pretrained
    from weightsmith.torch.profiling import profile

__all__ = ["calibrate", "custom_operator", "export_onnx", "freeze", "from_pretrained", "profile"]

_MODULES = {
    "calibrate": "calibration",
    "custom_operator": "export",
    "export_onnx": "export",
    "freeze": "freezing",
    "from_pretrained": "pretrained",
    "profile": "profiling",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return list(__all__)
