"""Finding the quantised layers of a model, and the layout of each."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.dtypes import bits_of, is_float
from weightsmith.core.errors import UnfamiliarError
from weightsmith.core.roles import role_of
from weightsmith.core.strided import transpose
from weightsmith.core.tensor import Role, Tensor
from weightsmith.formats.configs import QUANTIZATION_KEYS, stores_inputs_first, text_parts
from weightsmith.formats.quantized.layer import QuantizedLayer
from weightsmith.formats.quantized.scaled import SCALES, packed_codes, plain_codes
from weightsmith.formats.quantized.words import awq_codes, gptq_codes

SIDECAR = "quantize_config.json"  # where GPTQ's tools keep their settings
# For each method, the settings that choose a layout, with the values that are read.
_METHODS: dict[str, dict[str, tuple[object, ...]]] = {
    "fp8": {},
    "fbgemm_fp8": {},
    "compressed-tensors": {
        "format": (
            *(
                f"{kind}-quantized"
                for kind in ("float", "int", "naive", "pack", "nvfp4-pack", "mxfp4-pack", "mxfp8")
            ),
            "mixed-precision",
        ),
        "transform_config": (),
    },
    "gptq": {
        "checkpoint_format": ("gptq", "gptq_v2"),
        "format": ("gptq", "gptq_v2"),
        "is_marlin_format": (),
        "rotation": (),
    },
    "awq": {"version": ("gemm", "GEMM"), "format": ("gemm",), "bits": (4,), "backend": ("auto", "autoawq")},
}
_OF_ACTIVATIONS = re.compile(
    r"(input|output|activation|q|k|v|kv)_(global_scale|scale(_ub)?|zero_point)|scale_input|scaled_fp8"
)
_RECALLED = 8  # arrays: two for each layer that a thread is reading


@dataclass(frozen=True)
class Dequantized:
    checkpoint: Checkpoint
    rebuilt: list[str]  # which are float32
    unused: dict[str, Tensor]  # the scales of activations


def settings_in(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a model's `quantization_config`, which is empty if it has none."""
    found = (part.get(key) for part in text_parts(config) for key in QUANTIZATION_KEYS)
    return next((each for each in found if each and isinstance(each, dict)), {})


def dequantize(checkpoint: Checkpoint, config: Mapping[str, Any], settings: Mapping[str, Any]) -> Dequantized:
    """Return the checkpoint as floats, or raise `UnfamiliarError`. Only scaled FP8 needs no settings."""
    method = _method_of(settings)
    recall = lru_cache(_RECALLED)(lambda make: make())
    rebuilt: dict[str, tuple[str, Tensor]] = {}
    taken: set[str] = set()
    for name, tensor in checkpoint.items():
        leaf = name.rpartition(".")[2]
        layer = QuantizedLayer(name.removesuffix(leaf), checkpoint, settings, recall, taken)
        if decode := _decoder_for(layer, leaf, tensor, method):
            is_turned = leaf == "qweight" and stores_inputs_first(config, name)
            rebuilt[name] = f"{layer.prefix}weight", transpose(decode(layer), (1, 0) if is_turned else (0, 1))
    unused = {
        n: t for n, t in checkpoint.items() if rebuilt and _OF_ACTIVATIONS.fullmatch(n.rpartition(".")[2])
    }
    kept = {name: tensor for name, tensor in checkpoint.items() if name not in taken and name not in unused}
    if left := [name for name, tensor in kept.items() if _is_left_over(name, tensor, method)]:
        raise UnfamiliarError(
            f"{left[0]!r} looks like quantised codes or their scales, in a layout that Weightsmith does not "
            f"rebuild. It knows {', '.join(_METHODS)}, and all but FP8 need the release's config.json."
        )
    tensors = dict(rebuilt.get(n, (n, t)) for n, t in checkpoint.items() if n in rebuilt or n in kept)
    aliases = {alias: first for alias, first in checkpoint.aliases.items() if alias in kept and first in kept}
    return Dequantized(
        Checkpoint(tensors, checkpoint.metadata, aliases), [name for name, _ in rebuilt.values()], unused
    )


def _method_of(settings: Mapping[str, Any]) -> str | None:
    if not settings:
        return None
    method = str(settings.get("quant_method", "an unnamed method")).lower()
    if method not in _METHODS:
        raise UnfamiliarError(
            f"It is quantised by {method}, and Weightsmith rebuilds only {', '.join(_METHODS)}."
        )
    for key, known in _METHODS[method].items():
        if settings.get(key) and settings[key] not in known:
            only = f" It reads only: {', '.join(map(str, known))}." if known else ""
            raise UnfamiliarError(
                f"Weightsmith does not rebuild {method} with {key} {str(settings[key])[:60]}.{only}"
            )
    match settings:
        case {"sparsity_config": {"format": str(format)}} if format != "dense":
            raise UnfamiliarError(f"Weightsmith does not rebuild {method} with the sparse format {format}.")
    return method


def _decoder_for(
    layer: QuantizedLayer, leaf: str, tensor: Tensor, method: str | None
) -> Callable[[QuantizedLayer], Tensor] | None:
    is_fp8 = is_float(tensor.dtype) and bits_of(tensor.dtype) == 8
    if leaf == "qweight":
        return {"gptq": gptq_codes, "awq": awq_codes}.get(method or "")
    if leaf == "weight_packed" and method == "compressed-tensors":
        return packed_codes
    if leaf == "weight" and (is_fp8 or (tensor.dtype == np.int8 and method == "compressed-tensors")):
        # With no method declared, FP8 that has no scale is only a narrow float.
        return plain_codes if method or any(layer.prefix + each in layer.tensors for each in SCALES) else None
    return None


def _is_left_over(name: str, tensor: Tensor, method: str | None) -> bool:
    """Return whether a tensor is codes or scales that no layer took, such as a stack of FP8 experts."""
    is_narrow = is_float(tensor.dtype) and bits_of(tensor.dtype) <= 8
    return role_of(name, tensor) is Role.QUANTIZED or (is_narrow and method is not None)
