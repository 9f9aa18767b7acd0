"""Limits on what a file may claim, well above what real models need. docs/limits.md lists them."""

from weightsmith.core.errors import InputError, UnfamiliarError

MAX_HEADER_BYTES = 100_000_000
MAX_TENSORS = 2_000_000
MAX_DIMENSIONS = 32
MAX_NESTING = 100

# Deflate, zero strides and sparse shapes let a small file claim much data.
# It may claim this many times its own size, or the allowance if that is more.
MAX_EXPANSION = 2_000
EXPANSION_ALLOWANCE = 1 << 30


def check_limit(value: int, limit: int, what: str, label: str) -> None:
    """Refuse the file `label` if its `what`, such as "tensor count", is past the limit."""
    if value > limit:
        raise InputError(
            f"{label}: its {what} is {value:,}, past the limit of {limit:,}. The file is probably damaged."
        )


def check_expansion(claimed_bytes: int, file_bytes: int, what: str, label: str) -> None:
    """Refuse a file whose contents would be far larger than the file."""
    limit = max(EXPANSION_ALLOWANCE, MAX_EXPANSION * file_bytes)
    if claimed_bytes > limit:  # as a sound sparse matrix may well be
        raise UnfamiliarError(f"{label}: its {what} is {claimed_bytes:,}, past the limit of {limit:,}.")
