"""MLX's affine groups, and its own names and layouts, back as transformers has them."""

from collections.abc import Mapping
from typing import Any

from weightsmith.core.dtypes import DTYPES, Array, as_float32
from weightsmith.core.errors import UnfamiliarError
from weightsmith.core.notes import note
from weightsmith.core.strided import contiguous_view, transpose
from weightsmith.core.tensor import RowTensor, Tensor, map_values, rows_of
from weightsmith.formats.configs import text_setting
from weightsmith.formats.mlx.names import FAMILIES, expert_name, text_name
from weightsmith.formats.modules import TOWER, family_name
from weightsmith.formats.quantized.layer import QuantizedLayer
from weightsmith.quant.packing import unpack_codes
from weightsmith.quant.schemes.integer import IntegerScheme
from weightsmith.quant.schemes.scheme import Quantized

_SHIFTED = ("layernorm.weight", "model.norm.weight", "q_norm.weight", "k_norm.weight")


class _Affine(RowTensor):
    def __init__(self, scheme: IntegerScheme, shape: tuple[int, int], *stored: Tensor) -> None:
        super().__init__(DTYPES["float32"], shape)
        self._scheme = scheme
        self._stored = [contiguous_view(each, (shape[0], each.shape[-1])) for each in stored]

    def rows(self, first: int, last: int) -> Array:
        words, scales, biases = (rows_of(each, first, last) for each in self._stored)
        codes = unpack_codes(words, self._scheme.code_bits, self.shape[1])
        return Quantized(self._scheme, codes, as_float32(scales), offsets=-as_float32(biases)).values()


def affine_codes(layer: QuantizedLayer) -> Tensor:
    """Decode a matrix, or a stack of them."""
    own = layer.settings.get(layer.name)
    own = own if isinstance(own, dict) else layer.settings
    words, bits, size = layer.take("weight"), own.get("bits", 0), own.get("group_size", 0)
    if own.get("mode", "affine") != "affine":
        raise UnfamiliarError(f"Weightsmith does not rebuild MLX's mode {str(own['mode'])[:60]}.")
    if (
        type(bits) is not int
        or bits not in range(1, 9)
        or size not in (32, 64, 128)
        or words.ndim not in (2, 3)
    ):
        raise layer.unfit(f"has {bits} bits in groups of {size}")
    inputs, rest = divmod(32 * words.shape[-1], bits)
    if rest or inputs % size:
        raise layer.unfit(f"packs codes of {bits} bits into {words.shape[-1]:,} words")
    grid = *words.shape[:-1], inputs // size
    scheme = IntegerScheme(0, (1 << bits) - 1, group_size=size)
    scales, biases = (layer.take(leaf, shape=grid) for leaf in ("scales", "biases"))
    flat = _Affine(scheme, (words.size // words.shape[-1], inputs), words, scales, biases)
    return flat if words.ndim == 2 else contiguous_view(flat, (*words.shape[:-1], inputs))


def require_known_family(config: Mapping[str, Any]) -> None:
    if (name := family_name(config)) not in FAMILIES:
        raise UnfamiliarError(
            f"It is an MLX folder of a {name} model, whose layout may differ from transformers'. Weightsmith "
            f"rebuilds those of {', '.join(FAMILIES)}."
        )
    if text_setting(config, "rope_traditional"):
        raise UnfamiliarError("It is an MLX folder with rope_traditional, which transformers does not run.")


def from_mlx(tensors: Mapping[str, Tensor], config: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return the language model's tensors under transformers' names, with each expert apart."""
    family = family_name(config)
    # mlx-lm tells by the same sign whether Qwen3.5's norms have had their one added.
    is_turned = any(name.endswith("conv1d.weight") and x.shape[-1] == 1 for name, x in tensors.items())
    is_shifted, found = is_turned and family.startswith("qwen3_5"), dict[str, Tensor]()
    for stored, tensor in tensors.items():
        name = text_name(stored)
        if TOWER.match(name):
            note("Only the language model of the MLX folder was read.")
        elif tensor.ndim == 3 and expert_name(module := name.removesuffix(".weight"), 0, family):
            for expert in range(tensor.shape[0]):
                matrix = contiguous_view(tensor, tensor.shape[1:], expert * tensor.size // tensor.shape[0])
                found[f"{expert_name(module, expert, family)}.weight"] = matrix
        elif is_turned and name.endswith("conv1d.weight"):
            found[name] = transpose(tensor, (0, 2, 1))
        elif is_shifted and name.endswith(_SHIFTED):
            found[name] = map_values(tensor, lambda each: as_float32(each) - 1, DTYPES["float32"])
        else:
            found[name] = tensor
    return found
