"""A profile, and its table."""

from dataclasses import dataclass

from weightsmith.core.report import Report
from weightsmith.core.units import format_bytes

_MOST_ROWS = 50
_TEXT_COLUMNS = ("module", "type", "output")
_NUMBER_COLUMNS = ("parameters", "trainable", "MACs", "weights", "gradients", "optimiser", "activations")


@dataclass(frozen=True, kw_only=True)
class CostTotals:
    """The cost of a module and all below it. A tied tensor counts once, under its first name."""

    parameters: int = 0
    trainable_parameters: int = 0
    macs: int = 0
    weight_bytes: int = 0
    buffer_bytes: int = 0
    gradient_bytes: int = 0
    optimizer_bytes: int = 0
    activation_bytes: int = 0  # what autograd saves for the backward pass, weights aside


@dataclass(frozen=True, kw_only=True)
class ModuleCost(CostTotals):
    name: str  # empty for the model itself
    type: str
    calls: int
    output_shape: tuple[int, ...] | None  # of the first tensor that its first call returned

    @property
    def depth(self) -> int:
        return self.name.count(".") + 1 if self.name else 0


@dataclass(frozen=True, kw_only=True, repr=False)
class Profile(CostTotals, Report):
    """The whole model's cost, and each module's by name. It prints as a table."""

    optimizer: str
    modules: dict[str, ModuleCost]

    @property
    def training_bytes(self) -> int:
        """The memory that one training step holds, without the scratch space of kernels."""
        model = self.weight_bytes + self.buffer_bytes
        return model + self.gradient_bytes + self.optimizer_bytes + self.activation_bytes

    def table(self, depth: int | None = None) -> str:
        """Return a table of the modules down to `depth`: by default, as deep as fits on a screen."""
        if depth is None:
            depths = sorted(module.depth for module in self.modules.values())
            depth = max(1, depths[_MOST_ROWS] - 1) if len(depths) > _MOST_ROWS else depths[-1]
        shown = [module for module in self.modules.values() if module.depth <= depth]
        rows = [_TEXT_COLUMNS + _NUMBER_COLUMNS, *map(_row, shown)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(
                cell.ljust(width) if index < len(_TEXT_COLUMNS) else cell.rjust(width)
                for index, (cell, width) in enumerate(zip(row, widths, strict=True))
            )
            for row in rows
        ]
        lines.insert(1, "-" * len(lines[0]))
        if hidden := len(self.modules) - len(shown):
            lines.append(f"... and {hidden:,} deeper modules; .table(depth={depth + 1}) shows more")
        summary = (
            f"{self.parameters:,} parameters ({self.trainable_parameters:,} trainable), "
            f"{_format_macs(self.macs)} multiply-accumulates, "
            f"{format_bytes(self.training_bytes)} to train with {self.optimizer}."
        )
        return "\n".join([*lines, "", summary, *(f"Note: {note}" for note in self.notes)])

    def __repr__(self) -> str:
        return self.table()


def _row(module: ModuleCost) -> tuple[str, ...]:
    sizes = module.weight_bytes, module.gradient_bytes, module.optimizer_bytes, module.activation_bytes
    return (
        "  " * module.depth + (module.name.rpartition(".")[2] or "(model)"),
        module.type,
        "-" if module.output_shape is None else "x".join(map(str, module.output_shape)) or "scalar",
        f"{module.parameters:,}",
        f"{module.trainable_parameters:,}",
        _format_macs(module.macs),
        *map(format_bytes, sizes),
    )


def _format_macs(count: int) -> str:
    for unit, size in (("T", 1e12), ("G", 1e9), ("M", 1e6)):
        if count >= size:
            return f"{count / size:.2f} {unit}"
    return f"{count:,}"
