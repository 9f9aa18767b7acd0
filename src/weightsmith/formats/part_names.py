"""What a file's name says of whether its model has other files, in any format."""

import posixpath
import re

from weightsmith.core.shard_names import ShardName, is_index_name
from weightsmith.formats.table import DISTRIBUTED, FORMATS, GGUF, PYTORCH

_RANK = re.compile(r"rank[_-]?(\d+)", re.IGNORECASE)
_GRAPH_SUFFIXES = tuple(format.suffix for format in FORMATS if format.has_graph)


def split_name(path: str) -> ShardName | None:
    """Parse the name of a part of a split GGUF model, which has no index."""
    name = ShardName.of(path)
    return name if name and name.suffix.lower() == GGUF.suffix else None


def rank_named(path: str) -> int | None:
    """Return the rank in the name of a file that may be one rank's part of a checkpoint."""
    name = posixpath.basename(path).lower()
    if name.endswith(DISTRIBUTED.suffix):
        found = re.fullmatch(r"__(\d{1,9})_\d+\.distcp", name)
    else:
        found = _RANK.search(name) if name.endswith(PYTORCH.suffixes) else None
    return found and int(found[1][:9])


def may_name_others(path: str) -> bool:
    """Return whether a model that is opened by this file may have further files."""
    return is_index_name(path) or path.lower().endswith(_GRAPH_SUFFIXES) or split_name(path) is not None


def may_have_peers(path: str) -> bool:
    """Return whether the file may be one of several that have no index, and are found by their names."""
    return split_name(path) is not None or rank_named(path) is not None


def may_own_others(path: str) -> bool:
    """Return whether the file may name others, or be the first of several that have no index."""
    split = split_name(path)
    return int(split.number) == 1 if split else may_name_others(path) or rank_named(path) == 0
