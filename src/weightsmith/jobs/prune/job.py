"""Pruning one model."""

from collections.abc import Iterable

from weightsmith.core.patterns import Patterns
from weightsmith.jobs.prune.channels import prune_channels
from weightsmith.jobs.prune.options import Options, check_options
from weightsmith.jobs.prune.report import PruneReport
from weightsmith.jobs.prune.zeroing import zero_weights
from weightsmith.sources.source import open_source
from weightsmith.storage.locations import Location


def prune(
    src: Location,
    dst: Location | None = None,
    *,
    sparsity: float | None = None,
    scope: str = "global",
    pattern: str | None = None,
    channels: bool = False,
    calibration: Location | None = None,
    ops: str | Iterable[str] | None = None,
    include: Patterns | None = None,
    exclude: Patterns | None = None,
    also: Patterns | None = None,
    member: str | None = None,
    force: bool = False,
    threads: int | None = None,
) -> PruneReport:
    """Write a model in its own format with its smallest weights zeroed, and nothing else changed.

    Of the n magnitudes in ascending order, the one at index int(n * sparsity) is the threshold, and those
    strictly below it become zero. With `scope="tensor"`, each tensor has its own. A `pattern` such as "2:4"
    keeps the two largest of each four along the input axis. `ops` names the ONNX operators whose weights are
    pruned. `channels` instead removes the share `sparsity` of the channels of an ONNX model's layers.

    With the statistics file `calibration`, what goes is chosen by its effect on the output, and the weights
    that stay and their biases are refitted.
    """
    options = check_options(
        sparsity=sparsity,
        scope=scope,
        pattern=pattern,
        channels=channels,
        calibration=calibration,
        ops=ops,
        include=include,
        exclude=exclude,
        also=also,
        force=force,
        threads=threads,
    )
    return prune_with(options, src, dst, member)


def prune_with(options: Options, src: Location, dst: Location | None, member: str | None) -> PruneReport:
    carry_out = prune_channels if options.method == "channels" else zero_weights
    source = open_source(src)
    return carry_out(source, source.model(member), dst, options)
