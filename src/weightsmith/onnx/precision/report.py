"""What a report says of a graph's nodes. Importing it needs no extra."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Float32Node:
    """A node that still computes in float32."""

    name: str
    operator: str
    reason: str
