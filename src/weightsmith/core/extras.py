"""Optional dependencies."""

from importlib.util import find_spec

from weightsmith.core.errors import MissingExtraError

_MODULES = {
    "html": ("plotly",),
    "llama": ("llama_cpp",),
    "onnx": ("onnx", "onnx_ir", "onnxruntime"),
    "torch": ("torch",),
}


def has_extra(extra: str) -> bool:
    return all(map(find_spec, _MODULES[extra]))


def require_extra(extra: str, purpose: str, *modules: str, otherwise: str = "") -> None:
    """Raise unless the extra is installed, or just the `modules` of it that are named.

    `otherwise` is a sentence on how to do without it.
    """
    for module in modules or _MODULES[extra]:
        if find_spec(module) is None:
            advice = f"\n{otherwise}" if otherwise else ""
            raise MissingExtraError(
                f"{purpose} needs {module}. In Weightsmith's checkout, run: pip install '.[{extra}]'{advice}"
            )
