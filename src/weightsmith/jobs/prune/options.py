"""The options of pruning, checked against each other before any work."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from weightsmith.core.errors import UsageError
from weightsmith.core.parallel import thread_count
from weightsmith.core.patterns import Patterns, as_patterns
from weightsmith.formats.model import Model
from weightsmith.formats.onnx.operators import WEIGHT_OPERATORS
from weightsmith.jobs.quantize.suffix import check_suffix
from weightsmith.jobs.rewriting import output_for
from weightsmith.sources.source import Source
from weightsmith.storage.locations import Location, place_of
from weightsmith.storage.outputs import Output

DEFAULT_OPERATORS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_SCOPES = ("global", "tensor")


@dataclass(frozen=True, kw_only=True)
class Options:
    method: str  # a scope, "pattern" or "channels"
    sparsity: float
    pattern: tuple[int, int] | None  # N kept of each M
    operators: tuple[str, ...] | None
    include: list[str]
    exclude: list[str]
    also: list[str]
    calibration: Location | None
    force: bool
    threads: int

    def output(self, source: Source, model: Model, dst: Location | None) -> Output:
        output = output_for(source, dst, "pruned", self.force)
        if source.entry or self.method == "channels":  # otherwise the output is a folder
            check_suffix("prune", output.path, model)
        if self.calibration is None:
            return output
        return Output(output.path, self.force, (*output.inputs, place_of(self.calibration)))


def check_options(
    *,
    sparsity: float | None,
    scope: str,
    pattern: str | None,
    channels: bool,
    ops: str | Iterable[str] | None,
    include: Patterns | None,
    exclude: Patterns | None,
    also: Patterns | None,
    calibration: Location | None,
    force: bool,
    threads: int | None,
) -> Options:
    if scope not in _SCOPES:
        raise UsageError(f"The scope must be global or tensor, not {scope!r}.")
    added = as_patterns(also)
    if channels:
        others = {"--pattern": pattern, "--ops": ops, "--also": added, "--scope": scope != "global"}
        if given := [flag for flag, value in others.items() if value]:
            raise UsageError(f"--channels removes whole channels, so {given[0]} does not apply. Drop one.")
    if sparsity is not None:
        _check_share(sparsity)
    runs = None if pattern is None else _parse_pattern(pattern)
    if runs:
        implied = 1 - runs[0] / runs[1]
        if sparsity is not None and abs(sparsity - implied) > 0.005:  # so that 0.33 will do for 2:3
            raise UsageError(
                f"The pattern {pattern} zeroes a share of {implied:.3g}, not {sparsity:g}. Drop --sparsity."
            )
        sparsity = implied
    if sparsity is None:
        raise UsageError("Say how much to prune, with --sparsity 0.3 or --pattern 2:4.")
    return Options(
        method="channels" if channels else "pattern" if runs else scope,
        sparsity=float(sparsity),
        pattern=runs,
        operators=None if ops is None else _parse_operators(ops),
        include=as_patterns(include),
        exclude=as_patterns(exclude),
        also=added,
        calibration=calibration,
        force=force,
        threads=thread_count(threads),
    )


def _check_share(share: float) -> None:
    if not 0 <= share < 1:
        hint = f" For {share:g}%, give {share / 100:g}." if 1 <= share < 100 else ""
        raise UsageError(f"The share to prune is a fraction, at least 0 and below 1, not {share:g}.{hint}")


def _parse_pattern(pattern: str) -> tuple[int, int]:
    found = re.fullmatch(r"\s*(\d{1,6}):(\d{1,6})\s*", pattern)
    if not found or not 0 < int(found[1]) < int(found[2]):
        raise UsageError(
            f"A pattern is N:M with 0 < N < M, such as 2:4 to keep two weights of each four, not {pattern!r}."
        )
    return int(found[1]), int(found[2])


def _parse_operators(ops: str | Iterable[str]) -> tuple[str, ...]:
    known = {name.lower(): name for name in WEIGHT_OPERATORS}
    names = ",".join(as_patterns(ops)).replace(",", " ").split()
    for name in names or [""]:
        if name.lower() not in known:
            raise UsageError(
                f"{name!r} is no operator with weights. Choose from: {', '.join(known.values())}."
            )
    return tuple(dict.fromkeys(known[name.lower()] for name in names))
