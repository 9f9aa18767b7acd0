"""A model as it computes, and not as it is stored: with codes rebuilt as floats, and its adapter merged."""

import posixpath
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from weightsmith.core.casts import cast
from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.dtypes import DTYPES, DType, bits_of, is_float
from weightsmith.core.errors import InputError, naming
from weightsmith.core.notes import note
from weightsmith.core.tensor import Tensor
from weightsmith.core.units import plural
from weightsmith.formats import quantized
from weightsmith.formats.adapters.merge import Merged, merge
from weightsmith.formats.adapters.settings import ADAPTER_CONFIG
from weightsmith.formats.adapters.update import share_lost
from weightsmith.formats.configs import CONFIG, ModelFiles, usual_dtype
from weightsmith.formats.model import Files, Model
from weightsmith.sources.adapters import Adapter
from weightsmith.sources.overlay import overlay_for
from weightsmith.sources.source import Source
from weightsmith.storage.tree import OverlayTree

_FLOAT32 = DTYPES["float32"]
_MOST_LOST = 0.1  # of an update, before the result is float32 though the base is not


@dataclass(kw_only=True)
class DerivedModel(Model):
    """A model whose tensors are computed from another's, in a tree with the config that goes with them."""

    stored: Model
    added: list[str]  # the paths of files that its tree has anew
    adapter: Adapter | None
    merged: Merged | None
    rebuilt: quantized.Dequantized | None
    is_widened: bool  # what changed is float32, which no one asked for, to keep a small update

    def rewrite(self, changes: Mapping[str, Tensor], name: str, *, exposed: bool = False) -> Files:
        stored, tensors = self.stored, self.checkpoint
        if ModelFiles.beside(stored).has(ADAPTER_CONFIG):
            raise InputError(f"Another adapter lies beside {self.label}. Merge one with `convert` first.")
        is_altered = self.rebuilt or self.is_widened or (self.merged and self.merged.config)
        if is_altered or tensors.keys() != stored.checkpoint.keys():
            raise InputError(
                f"The adapter changes the tensors that {self.label} has. Merge it with `convert` first."
            )
        own = {key: each for key, each in tensors.distinct().items() if each is not stored.checkpoint[key]}
        for key, each in own.items():
            if key in stored.fixed or each.shape != stored.checkpoint[key].shape:
                raise InputError(f"{key!r} cannot be replaced in {self.label}. Merge with `convert` first.")
        merged = {key: stored.as_stored(key, each) for key, each in own.items()}
        return stored.rewrite(merged | dict(changes), name, exposed=exposed)


def is_merged(model: Model) -> bool:
    return isinstance(model, DerivedModel) and model.adapter is not None


def is_widened(model: Model) -> bool:
    return isinstance(model, DerivedModel) and model.is_widened


def fp8_inputs(model: Model) -> Collection[str]:
    """Return the weights whose inputs the model rounds to FP8, token by token."""
    return model.rebuilt.fp8_inputs if isinstance(model, DerivedModel) and model.rebuilt else ()


def paths_with(source: Source, model: Model) -> list[str]:
    """Return the source's files as the model's own tree has them, with those that come from its adapter."""
    if not isinstance(model, DerivedModel):
        return source.paths()
    return sorted(filter(model.tree.has, {*source.paths(), *model.added}))


def derive(
    model: Model,
    files: ModelFiles,
    adapter: Adapter | None,
    *,
    dequantize: bool,
    dtype: DType | None,
    keeps_float64: bool,
) -> Model:
    """Return the model with the adapter merged, and if asked, its codes rebuilt. Nothing is read yet."""
    config, checkpoint = files.fields(CONFIG), model.checkpoint
    rebuilt = _rebuilt(model, files, config) if dequantize else None
    if not adapter and not rebuilt:
        return model
    if rebuilt:
        checkpoint, config = rebuilt.checkpoint, rebuilt.config
        note(f"Read as floats: {plural(len(rebuilt.rebuilt), 'quantised weight')} of {model.label}.")
        if rebuilt.unused:
            note(
                "It also rounds its activations as it runs, which floats do not. The scales for that, such "
                f"as {min(rebuilt.unused)!r}, were left out."
            )
    elif quantized.settings_in(config):
        raise InputError(
            f"{model.label} is quantised, so an adapter cannot be added to it. Add --dequantize."
        )
    usual, decoded = usual_dtype(model.checkpoint, config), set(rebuilt.rebuilt if rebuilt else ())

    def dtype_for(name: str, tensor: Tensor) -> DType:
        if dtype is None:
            return usual if name in decoded else tensor.dtype
        return tensor.dtype if keeps_float64 and tensor.dtype == DTYPES["float64"] else dtype

    merged, is_widened = None, False
    if adapter:
        merge_as = partial(merge, checkpoint, config, adapter.weights.checkpoint, adapter.settings)
        if dtype is None and _would_be_lost(checkpoint, merge_as(lambda *_: _FLOAT32), dtype_for):
            dtype, is_widened = _FLOAT32, True
            note("The result is float32, as 16 bits would lose over a tenth of the adapter's update.")
        merged = merge_as(dtype_for)
        checkpoint = merged.checkpoint
        if not adapter.is_named:
            note(f"The adapter in {adapter.label} was applied.")
    rounded = {name: cast(name, checkpoint[name], dtype or usual) for name in decoded & checkpoint.keys()}
    beside = ModelFiles.beside(model)
    tuned, altered = (adapter.files, merged.config) if adapter and merged else (None, {})
    overlay = overlay_for(files, beside, tuned, config, altered)
    blobs = {posixpath.join(beside.path, name): blob for name, blob in overlay.items()}
    return DerivedModel(
        format=model.format,
        tree=OverlayTree(model.tree.label, blobs, model.tree),
        path=model.path,
        checkpoint=Checkpoint({**checkpoint, **rounded}, checkpoint.metadata, checkpoint.aliases),
        storages=model.storages,
        fixed=model.fixed,
        stored_axes={} if rebuilt else model.stored_axes,
        keeps_names=model.keeps_names,
        stored=model,
        added=[path for path, blob in blobs.items() if blob],
        adapter=adapter,
        merged=merged,
        rebuilt=rebuilt,
        is_widened=is_widened,
    )


def _rebuilt(model: Model, files: ModelFiles, config: Mapping[str, Any]) -> quantized.Dequantized | None:
    """Return None if there are no codes to rebuild. GGUF's and torch's are read as floats anyway."""
    if model.encodings:
        return None
    sidecar = files.fields(quantized.SIDECAR)
    settings = quantized.settings_in(config) or (sidecar and {"quant_method": "gptq"} | sidecar)
    with naming(model.label):
        found = quantized.dequantize(model.checkpoint, config, settings)
    return found if found.rebuilt else None


def _would_be_lost(before: Checkpoint, exact: Merged, dtype_for: Callable[[str, Tensor], DType]) -> bool:
    """Return whether rounding would undo much of the low-rank updates, or of the changes to whole tensors."""
    changed = [
        name for name, each in exact.checkpoint.distinct().items() if before.get(name, each) is not each
    ]
    kinds = set(changed) - set(exact.replaced), set(changed) & set(exact.replaced)
    return any(
        share_lost(
            (before[name], exact.checkpoint[name], dtype)
            for name in sorted(names)
            if before[name].ndim and bits_of(dtype := dtype_for(name, before[name])) == 16 and is_float(dtype)
        )
        > _MOST_LOST
        for names in kinds
    )
