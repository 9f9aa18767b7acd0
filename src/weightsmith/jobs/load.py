"""Reading a source's tensors from Python."""

from typing import Any, Literal

from weightsmith.core.checkpoint import Checkpoint, load_all
from weightsmith.core.errors import UsageError
from weightsmith.core.extras import require_extra
from weightsmith.sources.source import open_source
from weightsmith.steps.origins import mark_origin
from weightsmith.storage.locations import Location


def open(src: Location, *, member: str | None = None, base: Location | None = None) -> Checkpoint:
    """Open the tensors of a file, folder, archive or Hub model. Nothing is decoded until one is read."""
    checkpoint = open_source(src, base).model(member).checkpoint
    mark_origin(checkpoint.values(), src, base)
    return checkpoint


def load(
    src: Location,
    *,
    framework: Literal["numpy", "torch"] = "numpy",
    member: str | None = None,
    base: Location | None = None,
    threads: int | None = None,
) -> dict[str, Any]:
    """Load every tensor of a source, in memory. Tied weights share one array."""
    if framework not in ("numpy", "torch"):
        raise UsageError(f"framework must be 'numpy' or 'torch', not {framework!r}.")
    checkpoint = open(src, member=member, base=base)
    if framework == "numpy":
        return load_all(checkpoint, threads)
    require_extra("torch", "Loading torch tensors")
    from weightsmith.torch.tensors import to_torch

    return load_all(checkpoint, threads, to_torch)
