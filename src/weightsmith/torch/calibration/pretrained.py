"""Calibrating a transformers model on text: the user's, its own, or both."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version

import numpy as np
import torch
import xxhash

from weightsmith.core.dtypes import Array, as_float32, is_float
from weightsmith.core.errors import InputError
from weightsmith.core.progress import progress
from weightsmith.core.units import format_bytes
from weightsmith.formats.identities import digest_of
from weightsmith.formats.statistics_parts import calibrated_in, keep_part, note_resumed, runnable_identities
from weightsmith.quant.statistics import LayerStatistics
from weightsmith.shrink.coverage import Calibrated
from weightsmith.storage.locations import Place
from weightsmith.storage.needs import Confirm, Needs
from weightsmith.storage.workspace import workspace_for
from weightsmith.text.corpus import Corpus
from weightsmith.text.sampler import as_windows
from weightsmith.text.windows import Mix, default_mix
from weightsmith.torch.blocks import BlockRunner
from weightsmith.torch.calibration.blockwise import BackwardSweep
from weightsmith.torch.calibration.resources import Resources, widest_input
from weightsmith.torch.errors import explained, quietly
from weightsmith.torch.language import LanguageModel, device_named, free_memory
from weightsmith.torch.lazy import LazyTensor
from weightsmith.torch.live import using_threads
from weightsmith.torch.pretrained import ModelBuilder
from weightsmith.torch.writers import ModuleWriter

_BACKWARD_WORK = 3  # of a stage, over its work on the way forward


@contextmanager
def calibrate_pretrained(
    builder: ModelBuilder,
    text: Corpus,
    output: Place,
    device: str | None,
    threads: int | None,
    confirm: Confirm,
    copies: int,
) -> Iterator[Calibrated]:
    """Yield the statistics, by the weight file's names. They lie beside `output`, where `copies` must fit."""
    model = LanguageModel.of(builder, device_named(device))
    weights = model.weights
    writer = ModuleWriter(model, builder.tokenizer())
    with using_threads(threads):
        mix = default_mix(writer, text, widest_input(model))
    windows = list(mix.read)
    own, is_local = Resources.of(model, mix), model.device.type == "cpu"
    if not is_local and own.memory > (free := free_memory(model.device)):
        raise InputError(
            f"Calibrating needs about {format_bytes(own.memory)} of memory on {model.device} for the widest "
            f"block, and {format_bytes(free)} is free. Close other programs, or leave out --device."
        )
    identities = runnable_identities(weights.checkpoint, weights.label)
    key = _resume_key(builder, model, identities, mix)
    with workspace_for(output, key) as workspace, using_threads(threads):
        disk = workspace.growth(own.states + copies * own.statistics)
        confirm(Needs(own.operations, own.memory * is_local, (disk,)))
        note_resumed(workspace)
        if mix.own_tokens:
            if not workspace.has("text.npy"):
                workspace.save("text", writer.write(mix.own_tokens))
            windows += as_windows(workspace.load("text"))
        _sweep(model, model.runner(list(map(torch.from_numpy, windows)), workspace), identities, mix.tokens)
        yield calibrated_in(
            workspace, weights.checkpoint, weights.label, identities, str(mix.corpus), windows
        )


def _resume_key(
    builder: ModelBuilder, model: LanguageModel, identities: Mapping[str, object], mix: Mix
) -> str:
    """Describe all that the samples and statistics depend on, so that only the same run is resumed."""
    files = builder.pretrained.companions()
    tensors = model.weights.checkpoint.items()
    work = {
        "releases": [version(each) for each in ("weightsmith", "torch", "transformers")],
        "floats": identities,
        "integers": {name: digest_of(each) for name, each in tensors if not is_float(each.dtype)},
        "files": {name: [xxhash.xxh3_64_hexdigest(bytes(c)) for c in each] for name, each in files.items()},
        "template": builder.tokenizer().chat_template,  # which may lie in a subfolder
        "options": [builder.trust_remote_code, model.device.type],
        "text": [mix.own_tokens, [each.tolist() for each in mix.read]],
    }
    return json.dumps(work, sort_keys=True)


def _sweep(model: LanguageModel, runner: BlockRunner, identities: Mapping[str, object], tokens: int) -> None:
    """Run the model forwards and backwards, and keep the statistics in the workspace."""
    workspace, label = runner.workspace, model.weights.label
    remedy = "If it needs more than text, export it and use --inputs, or use weightsmith.torch.calibrate."

    lazy = (each for each in model.module.parameters() if isinstance(each, LazyTensor))
    loaded = {name for each in lazy for name in each.sources}
    unused = [
        name for name in identities if name not in loaded and name not in model.weights.checkpoint.aliases
    ]

    def size_of(module: torch.nn.Module | None) -> int:
        """Estimate a stage's work by its weights. The last has the head, as large as the embedding."""
        if module is None:
            return int(model.module.get_input_embeddings().weight.numel())
        return sum(each.numel() for each in module.parameters()) if module in model.blocks else 0

    def keep(part: str, layers: Mapping[str, LayerStatistics]) -> None:
        stored = dict(
            each for name, layer in layers.items() for each in _in_file(sweep.weights[name], layer, model)
        )
        # A format with no ties may hold an embedding twice, and transformers then loads only one.
        stored |= {
            copy: stored[name]
            for name in list(stored)
            for copy in unused
            if identities[copy] == identities[name]
        }
        keep_part(workspace, part, stored)

    total = (1 + _BACKWARD_WORK) * sum(map(size_of, model.blocks)) + _BACKWARD_WORK * size_of(None)
    with (
        explained(f"{label} failed on this text", remedy),
        quietly(),
        progress("Calibrating", total) as advance,
    ):
        sweep = BackwardSweep(runner, runner.forward(lambda module: advance(size_of(module))), tokens)
        sweep.run(keep, lambda module: advance(_BACKWARD_WORK * size_of(module)))


def _in_file(
    weight: torch.Tensor, layer: LayerStatistics, model: LanguageModel
) -> Iterator[tuple[str, LayerStatistics]]:
    """Yield the statistics of each stored tensor in a parameter. Experts are stacked as they load."""
    checkpoint = model.weights.checkpoint
    if not isinstance(weight, LazyTensor):
        return
    if weight.as_stored().is_read_as_is:
        yield weight.sources[0], layer
        return
    rows = weight.detach().cpu().numpy().reshape(-1, layer.layout.inputs)
    for name in weight.sources if not layer.layout.transposed else ():
        if (start := _row_of(as_float32(checkpoint[name].numpy()), rows)) is not None:
            group, first = divmod(start, layer.layout.outputs)
            if first + checkpoint[name].shape[0] <= layer.layout.outputs:
                yield name, layer.of_rows(group, first + np.arange(checkpoint[name].shape[0]))


def _row_of(part: Array, rows: Array) -> int | None:
    """Return the row at which `part` starts within `rows`, or None."""
    if part.shape[1:] != rows.shape[1:]:
        return None
    starts = np.flatnonzero((rows[:, :16] == part[0, :16]).all(axis=1)).tolist()
    return next((start for start in starts if np.array_equal(rows[start : start + len(part)], part)), None)
