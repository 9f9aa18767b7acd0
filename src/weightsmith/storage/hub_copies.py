"""The files of a repository that hold its safetensors model again, for other frameworks.

Only a name that a library gives to the whole model shows that. A suffix does not: spk_dict.pt,
mm_projector.bin and vocoder.onnx hold what no other file does.
"""

import posixpath
import re
from collections.abc import Collection

from weightsmith.core.shard_names import unsharded

MAIN_MODEL = ("model.safetensors", "model.safetensors.index.json")

_SUFFIXES = (".safetensors", ".bin", ".h5", ".msgpack", ".ot")
_FRAMEWORK = re.compile(r"^(pytorch|tf|flax|rust)_(?=model(\.|$))")
_PRECISION = r"(O\d|b?fp?\d+|u?int\d|q\d\w*|qu?int8\w*|bnb4|quantized)"
_EXPORT = re.compile(
    rf"(onnx/)?((en|de)coder_(with_past_)?)?model(_merged)?(_{_PRECISION})*\.onnx([._]data(_\d+)?)?"
    rf"|(openvino/)?openvino_((en|de)coder_(with_past_)?)?model(_{_PRECISION})*\.bin"
    r"|original/consolidated(\.\d+)?\.pth"
    r"|coreml/[\w-]+/float\d+_model\.mlpackage/.+"
)


def copies_among(files: Collection[str]) -> list[str]:
    if not any(name in files for name in MAIN_MODEL):
        return []
    originals = {_model_in(file) for file in files if _is_safetensors(file)} - {None}
    return [
        file
        for file in files
        if _EXPORT.fullmatch(file) or (not _is_safetensors(file) and _model_in(file) in originals)
    ]


def _is_safetensors(file: str) -> bool:
    return ".safetensors" in posixpath.basename(file)


def _model_in(file: str) -> tuple[str, str] | None:
    """Return the folder and name of the model that a file is part of, whichever framework it is for."""
    folder, name = posixpath.split(unsharded(file))
    stem, suffix = posixpath.splitext(name)
    return (folder, _FRAMEWORK.sub("", stem)) if suffix in _SUFFIXES else None
