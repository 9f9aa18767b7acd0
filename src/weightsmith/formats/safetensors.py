"""safetensors: a length, a JSON header, and the tensors' bytes with no gaps."""

import json
import math
from typing import Any

from weightsmith.core.blob import Blob
from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.dtypes import DTYPES, bits_of, name_of
from weightsmith.core.errors import InputError, UnfamiliarError
from weightsmith.core.limits import MAX_DIMENSIONS, MAX_HEADER_BYTES, check_limit
from weightsmith.core.tensor import StoredTensor
from weightsmith.formats.model import FlatModel, Model, Storage, trailing_bytes
from weightsmith.formats.pieces import Piece
from weightsmith.formats.table import SAFETENSORS
from weightsmith.storage.tree import Tree

_DTYPES = {
    code: DTYPES[name]
    for code, name in {
        "BOOL": "bool",
        "F4": "float4_e2m1fn",
        "F6_E2M3": "float6_e2m3fn",
        "F6_E3M2": "float6_e3m2fn",
        "F8_E4M3": "float8_e4m3fn",
        "F8_E4M3FNUZ": "float8_e4m3fnuz",
        "F8_E5M2": "float8_e5m2",
        "F8_E5M2FNUZ": "float8_e5m2fnuz",
        "F8_E8M0": "float8_e8m0fnu",
        "BF16": "bfloat16",
        "C64": "complex64",
        **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
        **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
        **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    }.items()
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_METADATA = "__metadata__"
_DISTRIBUTED = (
    "was written by one rank of torch.distributed.checkpoint, and may hold only slices of tensors. For the "
    "whole model, save it with enable_consolidation=True."
)


def recognises(head: bytes, blob: Blob) -> bool:
    return head[8:].lstrip()[:1] == b"{" and head[5:8] == b"\0\0\0"


def read(tree: Tree, path: str) -> Model:
    blob = tree.blob(path)
    header_size = int.from_bytes(blob.read(0, 8), "little")
    check_limit(header_size, MAX_HEADER_BYTES, "header size", blob.label)
    header = _parse_header(blob.read(8, header_size), blob.label)
    metadata = header.pop(_METADATA, None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise _damaged(blob.label, "its metadata is not a map of strings")

    end = start = 8 + header_size
    found = {name: _tensor(blob, start, name, entry) for name, entry in header.items()}
    tensors = dict(sorted(found.items(), key=lambda item: (item[1].offset, item[1].size > 0)))
    for name, tensor in tensors.items():
        if tensor.offset != end:
            fault = "follows a gap" if tensor.offset > end else "overlaps another"
            raise _damaged(blob.label, f"tensor {name!r} {fault}")
        end += tensor.nbytes
    return FlatModel(
        format=SAFETENSORS,
        tree=tree,
        path=path,
        checkpoint=Checkpoint(tensors, metadata),
        storages={path: [Storage.of(name, tensor) for name, tensor in tensors.items()]},
        places=tensors,
        flaw=trailing_bytes(blob, end),
        part=_DISTRIBUTED if "DCP_SHARDING_INFO" in metadata else None,
    )


def write(checkpoint: Checkpoint) -> list[Piece]:
    """Return the file. Each name of a tie gets its own copy. Wider types come first, to stay aligned."""
    ordered = sorted(checkpoint.items(), key=lambda item: -item[1].dtype.itemsize)
    header: dict[str, object] = {_METADATA: {"format": "pt", **checkpoint.metadata}}
    offset = 0
    for name, tensor in ordered:
        if name == _METADATA:
            raise InputError(f"safetensors reserves the name {name!r}. Rename that tensor.")
        if tensor.dtype not in _CODES or tensor.size * bits_of(tensor.dtype) % 8:
            raise InputError(
                f"safetensors cannot hold {name!r}, which is {name_of(tensor.dtype)} {list(tensor.shape)}. "
                "Choose another format, or leave the tensor out."
            )
        span = [offset, offset := offset + tensor.nbytes]
        header[name] = {"dtype": _CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise InputError(f"{len(checkpoint):,} tensors are too many for one safetensors file. Write shards.")
    return [len(text).to_bytes(8, "little") + text, *(tensor for _, tensor in ordered)]


def _parse_header(text: bytes, label: str) -> dict[str, Any]:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(fields := dict(pairs)) < len(pairs):
            raise _damaged(label, "a name occurs twice in its header")
        return fields

    try:
        header = json.loads(text.decode(), object_pairs_hook=unique)
    except (ValueError, RecursionError):
        raise _damaged(label, "its header is not JSON") from None
    if not isinstance(header, dict):
        raise _damaged(label, "its header is not a JSON object")
    return header


def _tensor(blob: Blob, start: int, name: str, entry: Any) -> StoredTensor:
    match entry:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [begin, end]} if all(
            type(number) is int and number >= 0 for number in (*shape, begin, end)
        ):
            pass
        case _:
            raise _damaged(blob.label, f"the header's entry for {name!r} is malformed")
    if code not in _DTYPES:
        blob.require(start, end)
        raise UnfamiliarError(
            f"{blob.label}: tensor {name!r} has the unknown dtype {code!r}. Upgrade Weightsmith."
        )
    check_limit(len(shape), MAX_DIMENSIONS, f"number of dimensions in {name!r}", blob.label)
    check_limit(math.prod(n or 1 for n in shape), 1 << 56, f"number of values in {name!r}", blob.label)
    if math.prod(shape) * bits_of(_DTYPES[code]) != 8 * (end - begin):
        raise _damaged(blob.label, f"the shape of {name!r} does not fit its {end - begin:,} bytes")
    return StoredTensor(blob, start + begin, _DTYPES[code], shape)


def _damaged(label: str, cause: str) -> InputError:
    return InputError(f"{label} is a damaged safetensors file: {cause}. Copy or download it again.")
