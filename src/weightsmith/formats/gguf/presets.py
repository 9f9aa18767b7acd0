"""The sizes that people know by llama-quantize's names, such as Q4_K_M. We take their sizes and speeds."""

import re

from weightsmith.formats.gguf.conversion import Conversion
from weightsmith.formats.gguf.parts import block_of
from weightsmith.formats.gguf.types import TYPES, GgufType

PRESETS = ("Q3_K_S", "Q3_K_M", "Q3_K_L", "Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M")
# These names mean one type throughout to us, so llama-quantize's mixes of them only set a speed.
OTHER_MIXES = ("Q2_K", "IQ4_XS", "Q8_0")
_FOR_OTHER_ROWS = {
    "Q2_K": "Q4_0",
    "IQ4_XS": "IQ4_NL",
    "Q3_K": "Q4_0",
    "Q4_K": "Q5_0",
    "Q5_K": "Q5_1",
    "Q6_K": "Q8_0",
    "Q8_0": "Q8_0",
}
TABLES = ("token_embd.weight", "per_layer_token_embd.weight")
HEAD = "output.weight"
_KINDS = {
    "attn_v": r"attn_(v|qkv|qkv_gate|kv_b)\.weight",
    "attn_k": r"attn_k\.weight",
    "attn_output": r"attn_output\.weight",
    "ffn_down": "ffn_down",
}


def preset_types(preset: str, conversion: Conversion) -> dict[str, GgufType]:
    """Return the type that llama-quantize gives each matrix whose rows are multiples of 32."""
    tensors, experts = conversion.tensors, conversion.setting("expert_count")
    plain = preset if preset in TYPES else preset[:4]
    types = {name: plain for name, each in tensors.items() if each.is_matrix}
    if plain != "Q8_0":
        for kind, pattern in _KINDS.items():
            names = sorted(filter(re.compile(pattern).search, types), key=lambda name: (block_of(name), name))
            for place, name in enumerate(names):
                place = block_of(name) if kind == "ffn_down" and experts > 1 else place
                count = conversion.setting("block_count") if kind == "ffn_down" else len(names)
                types[name] = _widened(preset, kind, place, count, experts == 8) or plain
        types |= {name: "Q6_K" for name in ((HEAD,) if HEAD in tensors else TABLES) if name in types}
    return {
        name: TYPES[_FOR_OTHER_ROWS[type] if tensors[name].tensor.shape[-1] % TYPES[type].length else type]
        for name, type in types.items()
    }


def _widened(preset: str, kind: str, block: int, blocks: int, has_eight_experts: bool) -> str | None:
    is_favoured = block < blocks // 8 or block >= 7 * blocks // 8 or (block - blocks // 8) % 3 == 2
    is_values = kind == "attn_v"
    if kind == "attn_k" or (has_eight_experts and is_values):
        return "Q8_0" if has_eight_experts else None
    if has_eight_experts and kind == "attn_output":
        return None if preset == "Q3_K_L" else "Q5_K"
    if kind == "attn_output":
        return {"Q2_K": "Q3_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K"}.get(preset)
    return {
        "Q2_K": "Q3_K",
        "Q3_K_M": "Q5_K" if block < (2 if is_values else blocks // 16) else "Q4_K",
        "Q3_K_L": "Q5_K",
        "Q4_K_S": "Q5_K" if block < (4 if is_values else blocks // 8) else None,
        "Q4_K_M": "Q6_K" if is_favoured else None,
        "Q5_K_M": "Q6_K" if is_favoured else None,
    }.get(preset)
