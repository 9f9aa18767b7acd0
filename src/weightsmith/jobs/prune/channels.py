"""Pruning that removes whole channels from an ONNX graph."""

import time

from weightsmith.core.errors import InputError
from weightsmith.core.extras import require_extra
from weightsmith.formats.model import Model
from weightsmith.formats.statistics import open_statistics
from weightsmith.jobs.prune.options import Options
from weightsmith.jobs.prune.report import ChannelGroup, NothingToPruneError, PruneReport
from weightsmith.sources.source import Source
from weightsmith.storage.locations import Location, label_of

_ACCURACY = (
    "Accuracy falls without further training, often sharply. Measure it with `weightsmith compare --inputs`."
)


def prune_channels(source: Source, model: Model, dst: Location | None, options: Options) -> PruneReport:
    """The result is one model, even from a folder: its shapes no longer fit any configuration there."""
    started = time.perf_counter()
    if model.format != "onnx":
        raise InputError(
            f"--channels follows a graph, and {model.label} is a {model.format} file, which has none. "
            "Make an ONNX model with `weightsmith export`."
        )
    require_extra("onnx", "Removing channels")
    from weightsmith.onnx.channels import remove_channels
    from weightsmith.onnx.files import load_graph, save_graph

    if dst is None and source.entry is None:
        dst = source.beside(f"{source.name}_pruned.onnx")
    output = options.output(source, model, dst)
    statistics = open_statistics(options.calibration, model) if options.calibration else None
    graph = load_graph(model)
    try:
        removal = remove_channels(
            graph, options.sparsity, include=options.include, exclude=options.exclude, statistics=statistics
        )
    except InputError as error:
        raise InputError(f"{model.label}: {error}") from None  # a graph in memory does not know its file
    if not removal.weights_before:
        raise NothingToPruneError(
            model.label, "no Conv, Gemm or MatMul has constant weights that are not already quantised."
        )
    removed = removal.weights_before - removal.weights_after
    output_bytes = save_graph(graph, output)
    return PruneReport(
        source=source.label,
        output=output.location,
        source_bytes=model.file_bytes,
        output_bytes=output_bytes,
        seconds=time.perf_counter() - started,
        method=options.method,
        sparsity=options.sparsity,
        weights=removal.weights_before,
        weights_removed=removed,
        groups=[
            ChannelGroup(
                layers=group.layers,
                width_before=group.width_before,
                width_after=group.width_after,
                reason=group.reason,
            )
            for group in removal.groups
        ],
        calibration=label_of(options.calibration) if options.calibration else None,
        uncalibrated=dict.fromkeys(removal.uncalibrated, "no statistics"),
        corrected_biases=removal.corrected_biases,
        notes=[_ACCURACY if removed else "There was nothing to prune: every group was left whole."],
    )
