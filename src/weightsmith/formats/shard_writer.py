"""Writing safetensors shards and their index, under the names that transformers expects."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Protocol, TypeVar

from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.errors import UsageError
from weightsmith.formats import safetensors
from weightsmith.formats.model import Files
from weightsmith.formats.table import INDEX_SUFFIX

SUFFIX = ".safetensors"

_SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?) *(?:([kmgt])(i?))?b?", re.IGNORECASE | re.ASCII)


class _Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


T = TypeVar("T", bound=_Sized)


def parse_size(size: int | str) -> int:
    """Return a number of bytes. As on the Hub, 5GB is decimal and 5GiB binary."""
    if found := _SIZE.fullmatch(str(size).strip()):
        number, prefix, binary = found.groups(default=" ")
        count: int = round(
            float(number) * (1024 if binary.strip() else 1000) ** " kmgt".index(prefix.lower())
        )
        if count > 0:
            return count
    raise UsageError(f"{size!r} is not a size. Give one above zero, such as 5GB or 500MiB.")


def write_shards(checkpoint: Checkpoint, stem: str, most_bytes: float, *, always_index: bool) -> Files:
    """Return files that each hold at most `most_bytes` of tensors, or else one, in the checkpoint's order.

    A model that fits in one is just STEM.safetensors, unless `always_index`.
    """
    groups = list(in_groups(checkpoint, most_bytes))
    if len(groups) == 1 and not always_index:
        return {stem + SUFFIX: safetensors.write(checkpoint)}
    shards = {f"{stem}-{n:05}-of-{len(groups):05}{SUFFIX}": group for n, group in enumerate(groups, 1)}
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in checkpoint.values())},
        "weight_map": {name: file for file, group in shards.items() for name in group},
    }
    files: Files = {
        file: safetensors.write(Checkpoint(group, checkpoint.metadata)) for file, group in shards.items()
    }
    return files | {stem + SUFFIX + INDEX_SUFFIX: [json.dumps(index, indent=2).encode() + b"\n"]}


def in_groups(
    tensors: Mapping[str, T], most_bytes: float, before_first: int = 0, beside_each: int = 0
) -> Iterator[dict[str, T]]:
    """Yield runs that each take at most so many bytes, or else hold one tensor. The first may hold none."""
    group: dict[str, T] = {}
    size = before_first
    for name, tensor in tensors.items():
        if (group or size) and size + tensor.nbytes + beside_each > most_bytes:
            yield group
            group, size = {}, 0
        group[name] = tensor
        size += tensor.nbytes + beside_each
    yield group
