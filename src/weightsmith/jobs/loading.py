"""Reading a source's tensors from Python."""

from typing import Any, Literal

from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.errors import UsageError
from weightsmith.core.extras import require_extra
from weightsmith.core.parallel import ordered_map
from weightsmith.sources.source import open_source
from weightsmith.storage.locations import Location


def open(src: Location, *, member: str | None = None, base: Location | None = None) -> Checkpoint:
    """The tensors of a file, folder, archive or Hub model. Nothing is decoded until a tensor is read."""
    return open_source(src, base).model(member).checkpoint


def load(
    src: Location,
    *,
    framework: Literal["numpy", "torch"] = "numpy",
    member: str | None = None,
    base: Location | None = None,
    threads: int | None = None,
) -> dict[str, Any]:
    """Every tensor of a source, in memory. Tied weights share one array."""
    if framework not in ("numpy", "torch"):
        raise UsageError(f"framework must be 'numpy' or 'torch', not {framework!r}.")
    checkpoint = open(src, member=member, base=base)
    tensors = checkpoint.distinct()
    arrays = ordered_map(lambda tensor: tensor.numpy(), tensors.values(), threads)
    loaded: dict[str, Any] = dict(zip(tensors, arrays, strict=True))
    if framework == "torch":
        require_extra("torch", "Loading torch tensors")
        from weightsmith.torch.tensors import to_torch

        loaded = {name: to_torch(name, array) for name, array in loaded.items()}
    return {name: loaded[checkpoint.aliases.get(name, name)] for name in checkpoint}
