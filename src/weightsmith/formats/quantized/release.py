"""Finding the quantised layers of a model, and the layout of each."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np

from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.dtypes import bits_of, is_float
from weightsmith.core.errors import UnfamiliarError
from weightsmith.core.notes import note
from weightsmith.core.roles import role_of
from weightsmith.core.strided import transpose
from weightsmith.core.tensor import Role, Tensor
from weightsmith.formats.configs import stores_inputs_first
from weightsmith.formats.mlx.names import mlp_splits, text_config
from weightsmith.formats.modules import loads_only_stacks, rejoined, stacks_in
from weightsmith.formats.quantized.biases import added_biases
from weightsmith.formats.quantized.bnb import STATES, four_bit_codes, int8_codes
from weightsmith.formats.quantized.layer import QuantizedLayer
from weightsmith.formats.quantized.mlx import affine_codes, from_mlx, require_known_family
from weightsmith.formats.quantized.scaled import SCALES, packed_codes, plain_codes
from weightsmith.formats.quantized.settings import (
    METHODS,
    Settings,
    checked,
    group_sizes_in,
    packing_of,
    rounds_activations,
    rounds_tokens_to_fp8,
    without_settings,
)
from weightsmith.formats.quantized.words import awq_codes, gptq_codes

_OF_ACTIVATIONS = re.compile(
    r"(input|output|activation|q|k|v|kv)_(global_scale|scale(_ub)?|zero_point)|scale_input|scaled_fp8"
)
_RECALLED = 8  # arrays: two for each layer that a thread is reading
# These put a layer of their own in place of a linear one, so all that it holds is theirs.
_REPLACING = ("gptq", "awq", "auto-round", "bitsandbytes")


@dataclass(frozen=True)
class Dequantized:
    checkpoint: Checkpoint
    config: dict[str, Any]  # that goes with it
    rebuilt: list[str]  # which are float32
    unused: dict[str, Tensor]  # the scales of activations
    fp8_inputs: list[str]  # the weights whose inputs it rounds to FP8, token by token


def dequantize(checkpoint: Checkpoint, config: Mapping[str, Any], settings: Settings) -> Dequantized:
    """Return the checkpoint as floats, or raise `UnfamiliarError`. FP8 and bitsandbytes need no settings."""
    settings = checked(settings, config)
    method, group_sizes = settings.get("quant_method"), group_sizes_in(settings)
    if method == "mlx":
        require_known_family(config)
    recall = lru_cache(_RECALLED)(lambda make: make())
    rebuilt: dict[str, tuple[str, Tensor]] = {}
    taken: set[str] = set()
    layers: list[str] = []
    for name, tensor in checkpoint.items():
        leaf = name.rpartition(".")[2]
        layer = QuantizedLayer(name.removesuffix(leaf), checkpoint, settings, group_sizes, recall, taken)
        if decode := _decoder_for(layer, leaf, tensor):
            is_turned = stores_inputs_first(config, name) and _has_outputs_first(decode, settings)
            rebuilt[name] = (
                f"{layer.prefix}weight",
                transpose(decode(layer), (1, 0)) if is_turned else decode(layer),
            )
            layers.append(layer.prefix)
    if method in ("gptq", "auto-round"):
        taken |= added_biases(checkpoint, layers, config)
    unused = {
        n: t for n, t in checkpoint.items() if rebuilt and _OF_ACTIVATIONS.fullmatch(n.rpartition(".")[2])
    }
    kept = {name: tensor for name, tensor in checkpoint.items() if name not in taken and name not in unused}
    _require_only_floats(kept, set(layers), method)
    if is_fp8 := bool(rebuilt) and rounds_tokens_to_fp8(settings):
        note("The release also rounds its activations to FP8. A run here does so too, but its floats do not.")
    elif rebuilt and not unused and rounds_activations(settings):
        note("The release also rounds its activations as it runs, which floats do not.")
    tensors = dict(rebuilt.get(n, (n, t)) for n, t in checkpoint.items() if n in rebuilt or n in kept)
    config = without_settings(config)
    if method == "mlx":
        tensors, config = rejoined(from_mlx(tensors, config), mlp_splits(config)), text_config(config)
    if rebuilt and loads_only_stacks(config):
        tensors = rejoined(tensors, stacks_in(config))
    stored = set(map(id, kept.values()))
    names = [name for name, each in tensors.items() if id(each) not in stored and each.dtype == np.float32]
    aliases = {
        alias: first
        for alias, first in checkpoint.aliases.items()
        if {alias, first} <= kept.keys() & tensors.keys()
    }
    return Dequantized(
        Checkpoint(
            tensors,
            {**checkpoint.metadata, "format": "pt"} if method == "mlx" else checkpoint.metadata,
            aliases,
        ),
        config,
        names,
        unused,
        names * is_fp8,
    )


def _decoder_for(
    layer: QuantizedLayer, leaf: str, tensor: Tensor
) -> Callable[[QuantizedLayer], Tensor] | None:
    method = layer.settings.get("quant_method")
    if leaf == "qweight" and method in ("gptq", "awq", "auto-round"):
        return awq_codes if "awq" in packing_of(layer.settings) else gptq_codes
    if leaf == "weight_packed" and method in ("compressed-tensors", "auto-round"):
        return packed_codes
    if leaf != "weight":
        return None
    if method == "mlx":
        return affine_codes if layer.has("scales") else None
    if layer.has(*STATES):
        return four_bit_codes
    if tensor.dtype == np.int8:
        return int8_codes if layer.has("SCB") else plain_codes if method == "compressed-tensors" else None
    is_fp8 = is_float(tensor.dtype) and bits_of(tensor.dtype) == 8
    # With no method declared, FP8 that has no scale is only a narrow float.
    return plain_codes if is_fp8 and (method or layer.has(*SCALES)) else None


def _has_outputs_first(decode: object, settings: Settings) -> bool:
    """Return whether the codes of a Conv1D were turned to lie as those of a Linear do."""
    return decode not in (plain_codes, packed_codes) or "llm_compressor" in packing_of(settings)


def _require_only_floats(kept: Mapping[str, Tensor], layers: Collection[str], method: str | None) -> None:
    """Refuse what no layer took and a model of floats would not use, such as a stack of FP8 experts."""
    for name, tensor in kept.items():
        is_narrow = is_float(tensor.dtype) and bits_of(tensor.dtype) <= 8
        if role_of(name, tensor) is Role.QUANTIZED or (is_narrow and method):
            advice = "" if method else ", and all but FP8 and bitsandbytes need the release's config.json"
            raise UnfamiliarError(
                f"{name!r} looks like quantised codes or their scales, in a layout that Weightsmith does not "
                f"rebuild. It knows those of linear layers in {', '.join(METHODS)}{advice}."
            )
        owners = accumulate(f"{part}." for part in name.split(".")[:-1])
        if method in _REPLACING and any(each in layers and name != f"{each}bias" for each in owners):
            raise UnfamiliarError(
                f"{name!r} is a part of a quantised layer that Weightsmith does not know, and without which "
                "the layer may compute something else."
            )
    if not layers and method in ("auto-round", "bitsandbytes", "mlx"):
        raise UnfamiliarError(
            f"Its config says that it is quantised by {method}, but it holds no codes. If its weights are "
            "floats already, delete quantization_config from config.json."
        )
