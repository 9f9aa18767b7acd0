"""The names of a model's shards and of their index, as transformers and llama.cpp write them."""

import posixpath
import re
from dataclasses import dataclass, replace

# transformers puts a variant, such as fp16, before the last suffix.
_INDEX = re.compile(r"\.index(\.[^/]+)?\.json$", re.IGNORECASE)
_SHARD = re.compile(r"(.*?)(?<!\d)(\d{1,6})-of-(\d{1,6})((?:\.[^./]+)+)", re.DOTALL)
_MOST_SHARDS = 10_000  # each is looked for


@dataclass(frozen=True)
class ShardName:
    """A path such as `model-00001-of-00002.safetensors`."""

    prefix: str
    number: str
    total: str
    suffix: str

    @staticmethod
    def of(path: str) -> "ShardName | None":
        found = _SHARD.fullmatch(path)
        if found and 1 < int(found[3]) <= _MOST_SHARDS and int(found[2]) <= int(found[3]):
            return ShardName(*found.groups())
        return None

    def __str__(self) -> str:
        return f"{self.prefix}{self.number}-of-{self.total}{self.suffix}"

    @property
    def stem(self) -> str:
        return self.prefix[:-1] if self.prefix.endswith(("-", "_", ".")) else self.prefix

    def paths(self) -> list[str]:
        """Return the paths of all the shards, in order."""
        width = len(self.number) if "0" in (self.number[0], self.total[0]) else 1
        return [str(replace(self, number=f"{n:0{width}}")) for n in range(1, int(self.total) + 1)]

    def indexes(self) -> list[str]:
        """Return where the index may be, for a plain model and for a variant."""
        name, suffix = posixpath.splitext(self.stem + self.suffix)
        stem, variant = posixpath.splitext(name)
        return [f"{name}{suffix}.index.json", f"{stem}{suffix}.index{variant}.json"]


def is_index_name(path: str) -> bool:
    return _INDEX.search(path) is not None


def without_index_suffix(path: str) -> str:
    return _INDEX.sub("", path)


def unsharded(path: str) -> str:
    """Return the name that the model of a shard or of an index has as one file, or else `path` itself."""
    if index := _INDEX.search(path):
        stem, suffix = posixpath.splitext(path[: index.start()])
        return stem + (index[1] or "") + suffix
    shard = _SHARD.fullmatch(path)
    return shard[1][:-1] + shard[4] if shard and shard[1].endswith("-") else path
