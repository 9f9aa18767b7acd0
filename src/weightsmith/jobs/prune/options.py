"""The options of pruning, checked against each other before any work."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from weightsmith.core.errors import UsageError
from weightsmith.core.parallel import thread_count
from weightsmith.core.patterns import Filter, as_patterns
from weightsmith.evaluation.budget import Budget
from weightsmith.formats.onnx.operators import WEIGHT_OPERATORS
from weightsmith.quant.statistics import LayerStatistics

DEFAULT_OPERATORS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_SCOPES = ("global", "tensor")
_MOST_FOR_A_BUDGET = 0.96


@dataclass(frozen=True, kw_only=True)
class PruneOptions:
    method: str  # a scope, "pattern" or "channels"
    sparsity: float  # with a budget, the most to try
    pattern: tuple[int, int] | None  # N kept of each M
    operators: tuple[str, ...] | None
    transforms: bool
    names: Filter
    threads: int
    statistics: Mapping[str, LayerStatistics] | None = None
    as_folder: bool = False  # a narrowed graph goes into one, with its companions


def check_options(
    sparsity: float | None,
    scope: str,
    pattern: str | None,
    channels: bool,
    ops: str | Iterable[str] | None,
    transforms: bool,
    names: Filter,
    budget: Budget | None,
    threads: int | None,
) -> PruneOptions:
    if scope not in _SCOPES:
        raise UsageError(f"The scope must be global or tensor, not {scope!r}.")
    if channels:
        others = {"--pattern": pattern, "--ops": ops, "--also": names.also, "--scope": scope != "global"}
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
    if sparsity is None and not budget:
        raise UsageError("Say how much to prune, with --sparsity 0.3, --pattern 2:4 or --budget kl=0.05.")
    return PruneOptions(
        method="channels" if channels else "pattern" if runs else scope,
        sparsity=_MOST_FOR_A_BUDGET if sparsity is None else float(sparsity),
        pattern=runs,
        operators=None if ops is None else _parse_operators(ops),
        transforms=transforms,
        names=names,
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
