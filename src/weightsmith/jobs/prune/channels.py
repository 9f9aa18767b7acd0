"""Pruning that removes whole channels from an ONNX graph."""

import posixpath

from weightsmith.core.errors import InputError, NothingToDoError
from weightsmith.core.extras import require_extra
from weightsmith.formats.model import Model
from weightsmith.jobs.prune.options import PruneOptions
from weightsmith.jobs.prune.report import PruneReport
from weightsmith.sources.pretrained import Pretrained
from weightsmith.sources.source import Source
from weightsmith.steps.graph_folders import save_in_folder
from weightsmith.steps.selection.select import REBUILD, select_tensors
from weightsmith.storage.outputs import Output


def prune_channels(source: Source, model: Model, output: Output, options: PruneOptions) -> PruneReport:
    require_extra("onnx", "Removing channels")
    from weightsmith.onnx.channels.removal import remove_channels
    from weightsmith.onnx.graph.files import load_graph, save_graph

    selection = select_tensors(model, options.names, REBUILD)
    graph = load_graph(model)
    try:
        removal = remove_channels(
            graph,
            options.sparsity,
            excluded=selection.excluded,
            unchosen=selection.left,
            statistics=options.statistics,
        )
    except InputError as error:
        raise InputError(f"{model.label}: {error}") from None  # a graph in memory does not know its file
    if not removal.weights_before:
        cause = "no Conv, Gemm or MatMul has constant weights that are not already quantised."
        if removal.enclosing:
            cause = (
                f"its layers lie inside {removal.enclosing}, and those of a subgraph are never narrowed. "
                "Without --channels, their weights can be zeroed."
            )
        raise NothingToDoError(f"{model.label} has nothing to prune: {cause}")
    if options.as_folder:
        named = {posixpath.basename(model.path): graph}
        output_bytes = save_in_folder(named, Pretrained.of(source, model), output, allow_custom=True)
    else:
        output_bytes = save_graph(graph, output)
    return PruneReport(
        source=source.label,
        output=output.location,
        source_bytes=source.size if options.as_folder else model.file_bytes,
        output_bytes=output_bytes,
        method=options.method,
        sparsity=options.sparsity,
        weights=removal.weights_before,
        weights_removed=removal.weights_before - removal.weights_after,
        groups=removal.groups,
        uncalibrated=dict.fromkeys(removal.uncalibrated, "no statistics"),
        corrected_biases=removal.corrected_biases,
    )
