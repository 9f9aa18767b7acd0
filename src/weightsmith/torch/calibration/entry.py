"""Calibrating a live module from Python."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.fingerprint import Fingerprint, hash_sample
from weightsmith.core.report import reporting
from weightsmith.core.tensor import ArrayTensor
from weightsmith.formats.statistics import write_statistics
from weightsmith.shrink.coverage import Coverage, coverage_of, covered_layers
from weightsmith.storage.locations import Location
from weightsmith.storage.outputs import output_at
from weightsmith.torch.calibration.passes import arguments_of, gather_statistics
from weightsmith.torch.live import named_tensors
from weightsmith.torch.tensors import to_numpy


@reporting
def calibrate(
    model: nn.Module, batches: Iterable[Any], dst: Location, *, logits: bool = False, force: bool = False
) -> Coverage:
    """Run a module on batches, and write the statistics that `pack` and `prune` take as `calibration`.

    A batch is the module's input, a tuple of its arguments or a dict of its keywords. Sensitivity is to KL
    divergence if the output is named "logits" or `logits` is set, and otherwise to squared error. The module
    runs in eval mode and is left as it was. The statistics serve any file that holds its weights.
    """
    output = output_at(dst, force)
    checkpoint = _checkpoint_of(model)
    hashes: set[int] = set()

    def noted(batch: Any) -> Any:
        hashes.update(_hash_samples(batch))
        return batch

    layers = gather_statistics(model, map(noted, batches), logits=logits)
    coverage = coverage_of(covered_layers(layers), checkpoint, type(model).__name__)
    write_statistics(layers, checkpoint.distinct(), output, Fingerprint.of(hashes))
    return coverage


def _hash_samples(batch: Any) -> Iterator[int]:
    """Yield the hashes that a batch's samples would have as the `--inputs` of the module's export."""
    args, kwargs = arguments_of(batch)
    parts = (*args, *kwargs.values())
    dense = (each for each in parts if isinstance(each, torch.Tensor) and each.layout == torch.strided)
    arrays = [each.detach().cpu().float().numpy() for each in dense if each.ndim and not each.is_nested]
    return map(hash_sample, zip(*arrays, strict=False))


def _checkpoint_of(model: nn.Module) -> Checkpoint:
    """Return the module's floating-point tensors, which are not copied if they lie on the CPU."""
    tensors = {
        name: tensor
        for name, tensor in named_tensors(model).items()
        if tensor.is_floating_point() and tensor.layout == torch.strided
    }
    firsts = {id(tensor): name for name, tensor in reversed(tensors.items())}
    arrays = {name: ArrayTensor(to_numpy(name, tensors[name])) for name in firsts.values()}
    return Checkpoint(
        {name: arrays[firsts[id(tensor)]] for name, tensor in tensors.items()},
        aliases={name: firsts[id(tensor)] for name, tensor in tensors.items() if name not in arrays},
    )
