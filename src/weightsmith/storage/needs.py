"""What long work will take. It is said at the start, and refused there if the machine lacks it."""

import shutil
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from weightsmith.core.errors import OutputError
from weightsmith.core.machine import held_memory, operations_per_second, require_memory
from weightsmith.core.progress import tell
from weightsmith.core.units import format_bytes, format_duration


@dataclass(frozen=True)
class Needs:
    operations: float = 0  # of a matrix product that would take as long
    memory: float = 0
    disk: tuple[tuple[Path, float], ...] = ()  # folders, and the bytes that will be added to each
    mapped: int = 0  # bytes of a model, beside the memory

    def then(self, later: "Needs") -> "Needs":
        """Return the needs of both, which take turns with the memory but not with the disk."""
        return Needs(
            self.operations + later.operations,
            max(self.memory, later.memory),
            self.disk + later.disk,
            max(self.mapped, later.mapped),
        )

    def confirm(self, activity: str, threads: int, device: str | None) -> None:
        require_memory(self.memory, activity, self.mapped)
        sizes, first = Counter[Path](), dict[int, Path]()
        for folder, size in self.disk:
            existing = next(each for each in (folder, *folder.absolute().parents) if each.exists())
            sizes[first.setdefault(existing.stat().st_dev, existing)] += round(size)
        for folder, size in sizes.items():
            if size > (free := shutil.disk_usage(folder).free):
                raise OutputError(
                    f"{activity} needs about {format_bytes(size)} of disk where {folder} is, and "
                    f"{format_bytes(free)} is free. Make room, or put the output or TMPDIR elsewhere."
                )
        duration = format_duration(self.operations / operations_per_second() / threads)
        tell(
            f"{activity} should take {duration}{'' if device in (None, 'cpu') else ' without the GPU'}, "
            f"with about {format_bytes(held_memory() + self.memory)} of memory"
            f"{' beside the model' * bool(self.mapped)} and {format_bytes(sizes.total())} of disk."
        )


Confirm: TypeAlias = Callable[[Needs], None]
