"""A GGUF file as a stream of bytes."""

import math
import posixpath
import struct
from collections.abc import Iterator, Mapping

import numpy as np
from gguf import GGML_QUANT_VERSION, GGUF_MAGIC, GGUF_VERSION, GGMLQuantizationType, Keys, LlamaFileType

from weightsmith.core import casts
from weightsmith.core.dtypes import DTYPES, Array, DType
from weightsmith.core.errors import UsageError
from weightsmith.formats.gguf.conversion import Conversion, MetadataWriter
from weightsmith.formats.gguf.parts import Converted, Stored
from weightsmith.formats.pieces import chunks_of
from weightsmith.formats.shard_writer import in_groups
from weightsmith.storage.rules import Chunks

PART_BYTES = 256  # at most, for a part's counts and its own metadata
_ENTRY_BYTES = 56  # at most, for a tensor in the header, beside its name
_MOST_PARTS = 65_535
# These describe a source's own files and types, and not the model.
_NOT_CARRIED = ("split.", "quantize.", "general.file_type", "general.quantization_version")
# For each float that llama.cpp runs: the type of a tensor, and of a file whose matrices have it.
FLOATS = {
    DTYPES["float32"]: (GGMLQuantizationType.F32, LlamaFileType.ALL_F32),
    DTYPES["float16"]: (GGMLQuantizationType.F16, LlamaFileType.MOSTLY_F16),
    DTYPES["bfloat16"]: (GGMLQuantizationType.BF16, LlamaFileType.MOSTLY_BF16),
}


def as_floats(converted: Converted, dtype: DType) -> Stored:
    """Return a matrix in `dtype`, which is one of `FLOATS`, and anything else in float32."""
    dtype = dtype if converted.is_matrix else DTYPES["float32"]
    name = ", ".join(converted.sources[:1])
    tensor = casts.cast(name, converted.tensor, dtype, "Choose bfloat16 or float32.")
    return Stored(FLOATS[dtype][0], tensor.shape, lambda: chunks_of([tensor]))


def unrounded(converted: Converted) -> Stored:
    """Return a tensor with its own values."""
    dtype = converted.tensor.dtype
    return converted.stored or as_floats(converted, dtype if dtype in FLOATS else DTYPES["float32"])


def gguf_files(
    name: str,
    conversion: Conversion,
    stored: Mapping[str, Stored],
    file_type: LlamaFileType,
    most: int | None,
) -> dict[str, Chunks]:
    """Return the file of this name, or its parts if it may take over `most` bytes."""
    ordered = {key: stored[key] for key in conversion.tensors}
    pairs = _pairs(conversion, file_type)
    metadata = sum(map(len, pairs.values()))
    entry, alignment = _ENTRY_BYTES + max(map(len, ordered), default=0), conversion.header.alignment
    groups = list(
        in_groups(ordered, (most or math.inf) - PART_BYTES - alignment, metadata, entry + alignment)
    )
    if len(groups) == 1:
        return {name: _file(pairs, ordered, alignment)}
    if len(groups) > _MOST_PARTS:
        raise UsageError(f"That would make {len(groups):,} parts. Give a larger --max-shard-size.")
    files, (stem, suffix) = dict[str, Chunks](), posixpath.splitext(name)
    for number, group in enumerate(groups):
        writer = MetadataWriter("")
        writer.add_uint16(Keys.Split.LLM_KV_SPLIT_NO, number)
        writer.add_uint16(Keys.Split.LLM_KV_SPLIT_COUNT, len(groups))
        writer.add_int32(Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT, len(ordered))
        own = {key: pair for key, pair in writer.header().pairs().items() if key.startswith("split.")}
        # Only the first part has the model's metadata, but each is aligned as that says.
        shared = {key: x for key, x in pairs.items() if not number or "alignment" in key}
        part = _file(shared | own, group, alignment)
        files[f"{stem}-{number + 1:05}-of-{len(groups):05}{suffix}"] = part
    return files


def write_gguf(
    conversion: Conversion, stored: Mapping[str, Stored], file_type: LlamaFileType
) -> Iterator[bytes | Array]:
    ordered = {name: stored[name] for name in conversion.tensors}
    return _file(_pairs(conversion, file_type), ordered, conversion.header.alignment)


def _file(
    pairs: Mapping[str, bytes], stored: Mapping[str, Stored], alignment: int
) -> Iterator[bytes | Array]:
    """Yield a file's bytes, calling the `chunks` of each tensor once, in order."""
    yield _header(pairs, stored, alignment)
    for name in stored:
        size = 0
        for chunk in stored[name].chunks():
            size += chunk.nbytes if isinstance(chunk, np.ndarray) else len(chunk)
            yield chunk
        if size != stored[name].nbytes:  # every later tensor would be read from the wrong place
            raise AssertionError(f"{name} has {size} bytes, and the header says {stored[name].nbytes}")
        yield bytes(-size % alignment)


def write_unrounded(conversion: Conversion) -> Iterator[bytes | Array]:
    stored = {name: unrounded(each) for name, each in conversion.tensors.items()}
    return write_gguf(conversion, stored, LlamaFileType.ALL_F32)


def header_bytes(conversion: Conversion) -> int:
    """Return the file's size without its tensors, or the padding of under 32 bytes after each."""
    return len(next(write_unrounded(conversion)))


def _pairs(conversion: Conversion, file_type: LlamaFileType) -> dict[str, bytes]:
    writer = MetadataWriter("")
    writer.add_file_type(file_type)
    writer.add_quantization_version(GGML_QUANT_VERSION)
    carried = conversion.header.pairs().items()
    return writer.header().pairs() | {key: pair for key, pair in carried if not key.startswith(_NOT_CARRIED)}


def _header(pairs: Mapping[str, bytes], stored: Mapping[str, Stored], alignment: int) -> bytes:
    table, offset = [], 0
    for name in stored:
        key, tensor = name.encode(), stored[name]
        layout = f"<Q{len(key)}sI{len(tensor.shape)}QIQ"
        table.append(
            struct.pack(layout, len(key), key, len(tensor.shape), *tensor.shape[::-1], tensor.type, offset)
        )
        offset += tensor.nbytes + -tensor.nbytes % alignment
    counts = struct.pack("<IIQQ", GGUF_MAGIC, GGUF_VERSION, len(table), len(pairs))
    header = b"".join([counts, *pairs.values(), *table])
    return header + bytes(-len(header) % alignment)
