"""The memory that llama.cpp takes beside a model's weights, by its own account."""

import os
import re
from dataclasses import dataclass

from weightsmith.core.errors import InputError
from weightsmith.formats.gguf.conversion import Conversion
from weightsmith.formats.gguf.writer import unrounded, write_unrounded
from weightsmith.llama.process import started
from weightsmith.storage.workspace import temporary_workspace

_CACHE = re.compile(r"^llama_(?:kv_cache|memory)\w*: size = +([\d.]+) MiB", re.M)
_BUFFER = re.compile(r"(?:output|compute) buffer size = +([\d.]+) MiB")
# For each token of the context. Some builds, such as 9222, hold a batch's mask in both float32 and float16.
_MASK_BYTES = 512 * 6


@dataclass(frozen=True, kw_only=True)
class ContextMemory:
    """In bytes, as llama-server sets a model up by default."""

    context: int  # tokens
    cache: int  # keys and values in float16, and any recurrent state
    buffers: int


def context_memory(conversion: Conversion, context: int, label: str) -> ContextMemory:
    """llama.cpp plans a context for a file with no values in it, and allocates nothing."""
    size = sum(unrounded(each).nbytes + conversion.header.alignment for each in conversion.tensors.values())
    with temporary_workspace() as workspace, started(label, 1) as llama:
        workspace.write("empty.gguf", [header := next(write_unrounded(conversion))])
        os.truncate(path := workspace.folder / "empty.gguf", len(header) + size)
        log = llama.call(_planned, str(path), context)
    cache, buffers = (round(2**20 * sum(map(float, each.findall(log)))) for each in (_CACHE, _BUFFER))
    if not buffers:
        raise InputError(f"This llama.cpp does not say what memory {label} takes.")
    return ContextMemory(context=context, cache=cache, buffers=max(buffers, _MASK_BYTES * context))


def _planned(_: object, path: str, context: int) -> str:
    from weightsmith.llama.runtime import log_of_planning

    return log_of_planning(path, context)
