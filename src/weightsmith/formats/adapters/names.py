"""Finding a module's tensor in a checkpoint. transformers saves many families under their older names."""

import re
from collections import defaultdict
from collections.abc import Collection

from weightsmith.core.wrappers import unwrapped

# Applied in order to the names on both sides, so that two spellings of one tensor come out the same.
_RESPELLINGS = {
    r"(?<![^.])((model|language_model|timm_model)\.)+|(?<=\.)vision_model\.": "",
    r"\bencoder\.layer\.": "layers.",
    r"\battention\.(?:attention|self)\.(q|k|v)(?:uery|ey|alue)\.": r"attention.\1_proj.",
    r"\battention\.output\.dense\.": "attention.o_proj.",
    r"\bintermediate\.dense\.": "mlp.fc1.",
    r"\boutput\.dense\.": "mlp.fc2.",
    r"\bblock_sparse_moe\.": "mlp.",
    r"\bmlp\.router\.(layer\.)?": "mlp.gate.",
    r"\bmlp\.input_linear\.weight": "mlp.experts.gate_up_proj",
    r"\bmlp\.output_linear\.weight": "mlp.experts.down_proj",
    r"(\bexperts\.\d+)\.w1\.": r"\1.gate_proj.",
    r"(\bexperts\.\d+)\.w2\.": r"\1.down_proj.",
    r"(\bexperts\.\d+)\.w3\.": r"\1.up_proj.",
    r"\b(predictions|lm_head)\.decoder\.bias$": r"\1.bias",
    r"^embed_out\.": "lm_head.",
    r"LayerNorm\.gamma$": "LayerNorm.weight",
    r"LayerNorm\.beta$": "LayerNorm.bias",
}


class Names:
    """The names of a base, which another class or version than the adapter's may have saved."""

    def __init__(self, names: Collection[str]) -> None:
        self._by_spelling: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
        for stored, name in unwrapped(names)[0].items():
            tail = name.partition(".")[2]
            spellings = {"exact": name, "tail": tail, "plain": _plain(name), "plain tail": _plain(tail)}
            for spelling in spellings.items():
                self._by_spelling[spelling].append(stored)

    def find(self, name: str) -> str | None:
        """Return the base's name for a tensor, if just one fits.

        It may be respelt, and either side may have one more prefix, as "transformer.h.0" has over "h.0".
        """
        tail = name.partition(".")[2]
        spellings = [("exact", name), ("plain", _plain(name)), ("tail", name), ("plain tail", _plain(name))]
        if "." in tail:
            spellings += [("exact", tail), ("plain", _plain(tail))]
        return next((found[0] for each in spellings if len(found := self._by_spelling[each]) == 1), None)


def _plain(name: str) -> str:
    for pattern, replacement in _RESPELLINGS.items():
        name = re.sub(pattern, replacement, name)
    return name
