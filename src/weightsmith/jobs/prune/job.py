"""Pruning one model."""

from collections.abc import Iterable
from dataclasses import replace

from weightsmith.core.errors import UsageError
from weightsmith.core.extras import require_extra
from weightsmith.core.notes import note
from weightsmith.core.patterns import Filter, Patterns
from weightsmith.core.report import reporting
from weightsmith.evaluation.budget import Budget, Rule
from weightsmith.formats.statistics import open_statistics
from weightsmith.jobs.prune.channels import prune_channels
from weightsmith.jobs.prune.options import check_options
from weightsmith.jobs.prune.report import PruneReport
from weightsmith.jobs.prune.zeros import zero_weights
from weightsmith.sources.inputs import Inputs, Numbers
from weightsmith.sources.source import open_source
from weightsmith.steps.graph_folders import goes_in_folder
from weightsmith.steps.held_out import require_held_out
from weightsmith.steps.results import output_in_kind
from weightsmith.storage.locations import Location, label_of


@reporting
def prune(
    src: Location,
    dst: Location | None = None,
    *,
    sparsity: float | None = None,
    scope: str = "global",
    pattern: str | None = None,
    channels: bool = False,
    calibration: Location | None = None,
    no_calibration: bool = False,
    inputs: Location | None = None,
    image_size: Numbers | None = None,
    image_mean: Numbers | None = None,
    image_std: Numbers | None = None,
    budget: str | Rule | None = None,
    ops: str | Iterable[str] | None = None,
    transforms: bool = False,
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
    pruned, and with `transforms` a Fourier basis or mel filters count as such weights. `channels` instead
    removes the share `sparsity` of the channels of an ONNX model's layers. It needs `inputs` or
    `calibration`, or else `no_calibration` to choose by the weights alone, which often ruins a model until it
    is trained again.

    With the statistics file `calibration`, what goes is chosen by its effect on the output, and the weights
    that stay and their biases are refitted.

    An ONNX model is calibrated on most of `inputs`, unless it has `calibration`, and evaluated on the rest.
    With a `budget` such as "kl=0.05", or a function of the two models' outputs, as much goes as keeps to it,
    up to any `sparsity`. If nothing can, that raises CheckError.

    A result that is found unfit to use is written, but has not `passed`, and `unusable` says why.
    """
    names, limits = Filter.of(include, exclude, also), Budget.of(budget)
    options = check_options(sparsity, scope, pattern, channels, ops, transforms, names, limits, threads)
    samples = Inputs.of(inputs, image_size, image_mean, image_std, bool(limits and limits.top1))
    if limits and not samples:
        raise UsageError("--budget is checked by running the model, so it needs --inputs.")
    if no_calibration and calibration is not None:
        raise UsageError("--no-calibration contradicts --calibration. Give one.")
    if no_calibration and not (channels or samples):
        raise UsageError("--no-calibration goes with --channels or --inputs. Without those, drop it.")
    source = open_source(src)
    model = source.model(member)
    if channels or samples:
        model.require_graph("--channels" if channels else "--inputs")
    if channels and not (samples or calibration or no_calibration):
        raise UsageError(
            "Removing channels by the weights alone often ruins a model. Give --inputs or --calibration, or "
            "--no-calibration if you will train the result again."
        )
    options = replace(options, as_folder=channels and goes_in_folder(source, model, dst))
    alone = channels and not options.as_folder
    output = output_in_kind(source, model, dst, force, tag="pruned", alone=alone, read=[calibration, inputs])
    options = replace(options, statistics=open_statistics(calibration, model) if calibration else None)
    if limits:
        require_held_out(samples, calibration, model, options.threads)
    method = prune_channels if channels else zero_weights
    if samples:
        require_extra("onnx", "Running a model on --inputs")
        from weightsmith.jobs.prune.measured import prune_measured

        calibrates = options.statistics is None and not no_calibration
        report = prune_measured(source, model, output, options, samples, limits, method, calibrates)
    else:
        report = method(source, model, output, options)
    if pattern is not None and scope != "global":
        note("--scope had no effect: a pattern compares only the weights of each run.")
    if channels and not report.weights_removed:
        note("There was nothing to prune: every group was left whole.")
    return replace(report, calibration=label_of(calibration)) if calibration else report
