"""The sizes that people know by llama-quantize's names, such as Q4_K_M. We take their sizes and speeds."""

from weightsmith.formats.gguf.conversion import Conversion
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


def preset_type(preset: str, name: str, conversion: Conversion) -> GgufType:
    """Return the type that llama-quantize gives a matrix, whose rows are multiples of 32."""
    tensors, plain = conversion.tensors, preset if preset in TYPES else preset[:4]
    if plain == "Q8_0":
        return TYPES[plain]
    if name == ("output.weight" if "output.weight" in tensors else "token_embd.weight"):
        type = "Q6_K"
    elif name.startswith("blk."):
        _, block, kind, _ = name.split(".")
        blocks = sum(each.endswith(".attn_norm.weight") for each in tensors)
        stack = tensors.get("blk.0.ffn_down_exps.weight")
        has_eight_experts = stack is not None and stack.tensor.shape[0] == 8
        type = _widened(preset, kind.removesuffix("_exps"), int(block), blocks, has_eight_experts) or plain
    else:
        type = plain
    return TYPES[_FOR_OTHER_ROWS[type] if tensors[name].tensor.shape[-1] % TYPES[type].length else type]


def _widened(preset: str, kind: str, block: int, blocks: int, has_eight_experts: bool) -> str | None:
    is_favoured = block < blocks // 8 or block >= 7 * blocks // 8 or (block - blocks // 8) % 3 == 2
    is_values = kind in ("attn_v", "attn_qkv")
    if has_eight_experts and kind in ("attn_k", "attn_v"):
        return "Q8_0"
    if has_eight_experts and kind == "attn_output":
        return None if preset == "Q3_K_L" else "Q5_K"
    if kind == "attn_output":
        return {"Q2_K": "Q3_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K"}.get(preset)
    if not is_values and kind != "ffn_down":
        return None
    return {
        "Q2_K": "Q3_K",
        "Q3_K_M": "Q5_K" if block < (2 if is_values else blocks // 16) else "Q4_K",
        "Q3_K_L": "Q5_K",
        "Q4_K_S": "Q5_K" if block < (4 if is_values else blocks // 8) else None,
        "Q4_K_M": "Q6_K" if is_favoured else None,
        "Q5_K_M": "Q6_K" if is_favoured else None,
    }.get(preset)
