"""The biases of zeros that AutoGPTQ gives to every quantised layer that had none."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from weightsmith.core.tensor import Tensor
from weightsmith.formats.configs import stores_inputs_first, text_setting

_QKV = r".*\.([qkv]_proj|qkv_proj|query_key_value)\.bias"
# The settings by which a config gives layers a bias, with the names of those biases.
_DECLARED = {
    **dict.fromkeys(("bias", "use_bias", "enable_bias", "add_bias_linear"), ".*"),
    **dict.fromkeys(("qkv_bias", "use_qkv_bias", "add_qkv_bias"), _QKV),
    "attention_bias": ".*(attn|attention).*",
    "mlp_bias": ".*mlp.*",
}


def added_biases(
    tensors: Mapping[str, Tensor], layers: Collection[str], config: Mapping[str, Any]
) -> set[str]:
    """Return the biases of these layers, given by their prefixes, that the model has no place for.

    Few configs say which layers have one. For the rest, a trained bias is never zero in every block.
    """
    names = [f"{prefix}bias" for prefix in layers]
    if not all(name in tensors for name in names):
        return set()
    declared = [pattern for key, pattern in _DECLARED.items() if text_setting(config, key)]
    if str(config.get("model_type")).startswith("qwen2") and text_setting(config, "qkv_bias") is None:
        declared.append(_QKV)
    kinds = defaultdict(list)
    for name in names:
        if not stores_inputs_first(config, name) and not any(re.fullmatch(each, name) for each in declared):
            kinds[re.sub(r"\.\d+\.", ".", name)].append(name)
    empty = (kind for kind in kinds.values() if not any(tensors[name].numpy().any() for name in kind))
    return {name for kind in empty for name in kind}
