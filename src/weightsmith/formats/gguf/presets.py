"""The sizes that people know by llama-quantize's names, such as Q4_K_M. We take their sizes and speeds."""

import re

from weightsmith.formats.gguf.conversion import Conversion
from weightsmith.formats.gguf.parts import block_of
from weightsmith.formats.gguf.types import TYPES, GgufType

SMALL_PRESETS = ("IQ2_M", "Q2_K_S", "IQ3_XS", "Q3_K_S", "IQ3_M", "Q3_K_M", "Q3_K_L")
PRESETS = (*SMALL_PRESETS, "Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M")
# The mixes that set the speed at any other size. To --precision, IQ4_XS and Q8_0 are one type throughout.
PACERS = ("IQ2_M", "IQ3_XS", "IQ3_M", "IQ4_XS", "Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M", "Q8_0")
TABLES = ("token_embd.weight", "per_layer_token_embd.weight")
HEAD = "output.weight"
_PLAIN = {"IQ2_M": "IQ2_S", "IQ3_XS": "IQ3_S", "IQ3_M": "IQ3_S", "IQ4_XS": "IQ4_XS"}
_FOR_OTHER_ROWS = {
    "Q2_K": "Q4_0",
    "Q3_K": "Q4_0",
    "Q4_K": "Q5_0",
    "Q5_K": "Q5_1",
    "Q6_K": "Q8_0",
    "Q8_0": "Q8_0",
}
_KINDS = {
    "query": r"attn_q\.weight",
    "key": r"attn_k\.weight",
    "value": r"attn_(v|qkv|qkv_gate|kv_b)\.weight",
    "output": r"attn_output\.weight",
    "up": "ffn_up",
    "gate": "ffn_gate",
    "down": "ffn_down",
}


def preset_types(preset: str, conversion: Conversion) -> dict[str, GgufType]:
    """Return the type that llama-quantize gives each matrix whose rows are multiples of 32."""
    tensors, experts, is_grouped = (
        conversion.tensors,
        conversion.setting("expert_count"),
        _is_grouped(conversion),
    )
    plain = _PLAIN.get(preset, preset[:4])
    types = {name: plain for name, each in tensors.items() if each.is_matrix}
    if plain != "Q8_0":
        for kind, pattern in _KINDS.items():
            names = sorted(filter(re.compile(pattern).search, types), key=lambda name: (block_of(name), name))
            for place, name in enumerate(names):
                place = block_of(name) if "ffn" in name and experts > 1 and preset != "IQ2_M" else place
                count = conversion.setting("block_count") if "ffn" in name else len(names)
                types[name] = _exception(preset, kind, place, count, experts, is_grouped) or plain
        table, head = ("IQ3_S", "Q5_K") if preset == "IQ2_M" else (plain, "Q6_K")
        types |= {name: table for name in TABLES if name in types}
        for name in types.keys() & ({HEAD} if HEAD in tensors else {*TABLES}):
            types[name] = "Q8_0" if tensors[name].tensor.shape[-1] % TYPES[head].length else head
    for name, type in types.items():
        if tensors[name].tensor.shape[-1] % TYPES[type].length:
            types[name] = _FOR_OTHER_ROWS.get(type, "IQ4_NL")
    return {name: TYPES[type] for name, type in types.items()}


def _is_grouped(conversion: Conversion) -> bool:
    """Say whether four or more heads share their keys, in the first block if the blocks differ."""
    heads, groups = (conversion.setting(f"attention.{key}") for key in ("head_count", "head_count_kv"))
    queries, keys = (conversion.tensors.get(f"blk.0.attn_{each}.weight") for each in "qk")
    if queries and keys and not (heads and groups):
        heads, groups = queries.tensor.size, keys.tensor.size
    return heads >= 4 * groups > 0


def _exception(preset: str, kind: str, block: int, blocks: int, experts: int, is_grouped: bool) -> str | None:
    """Return the type of a matrix that does not take the preset's plain one."""
    is_early, is_late = block < blocks // 8, block >= 7 * blocks // 8
    is_favoured = is_early or is_late or (block - blocks // 8) % 3 == 2
    favoured = dict.fromkeys(("Q4_K_M", "Q5_K_M"), "Q6_K" if is_favoured else None)
    match kind:
        case "key" | "value" if experts == 8:
            return "Q4_K" if preset == "IQ2_M" else "Q8_0"
        case "output" if experts == 8:
            return None if preset in ("Q2_K_S", "Q3_K_L") else "Q5_K"
        case "output":
            return {"IQ2_M": "IQ3_S", "IQ3_M": "Q4_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K"}.get(preset)
        case "value":
            return {
                **favoured,
                **({"Q2_K_S": "Q4_K", "IQ3_XS": "Q4_K", "IQ4_XS": "Q5_K"} if is_grouped else {}),
                "IQ2_M": "Q4_K" if is_grouped or experts >= 4 else "IQ3_S",
                "IQ3_M": "Q4_K",
                "Q3_K_M": "Q5_K" if block < 2 else "Q4_K",
                "Q3_K_L": "Q5_K",
                "Q4_K_S": "Q5_K" if block < 4 else None,
            }.get(preset)
        case "down":
            return {
                **favoured,
                **({"IQ2_M": "IQ3_S", "Q2_K_S": "Q4_K", "Q4_K_S": "Q5_K"} if is_early else {}),
                "IQ3_M": "Q4_K" if is_early or (experts == 8 and is_favoured) else None,
                "Q3_K_M": "Q5_K" if block < blocks // 16 else "Q4_K",
                "Q3_K_L": "Q5_K",
            }.get(preset)
    is_narrowed = kind in ("query", "key") or not (is_early or is_late)
    return "IQ3_XXS" if preset == "IQ3_XS" and is_narrowed else None
