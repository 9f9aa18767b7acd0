"""A model as it computes, and not as it is stored: with codes rebuilt as floats, and its adapter merged."""

import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from weightsmith.core.blob import Blob, BytesBlob
from weightsmith.core.casts import cast
from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.dtypes import DTYPES, DType, bits_of, is_float
from weightsmith.core.errors import InputError, UnfamiliarError, naming
from weightsmith.core.tensor import Tensor
from weightsmith.core.units import plural
from weightsmith.formats import quantized
from weightsmith.formats.adapters.merge import Merged, merge
from weightsmith.formats.adapters.settings import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from weightsmith.formats.configs import QUANTIZATION_KEYS, ModelFiles, encode_config, text_parts, text_setting
from weightsmith.formats.model import Files, Model
from weightsmith.sources.adapters import Adapter, adapter_for, is_adapter, settings_of
from weightsmith.sources.pretrained import CONFIG, description_of, weights_of
from weightsmith.sources.source import Source
from weightsmith.storage.tree import OverlayTree

NOT_APPLIED = "was not applied."
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model")
_TOKENIZER = (
    *_VOCABULARIES,
    *(
        "merges.txt",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "added_tokens.json",
        "chat_template.jinja",
    ),
)


@dataclass(kw_only=True)
class DerivedModel(Model):
    """Its tree has the config and the tokenizer that go with its tensors."""

    stored: Model
    added: list[str]  # the paths of files that its tree has anew
    adapter: Adapter | None
    merged: Merged | None
    rebuilt: quantized.Dequantized | None

    def rewrite(self, changes: Mapping[str, Tensor], name: str, *, exposed: bool = False) -> Files:
        stored = self.stored
        if stored.tree.has(posixpath.join(posixpath.dirname(self.path), ADAPTER_CONFIG)):
            raise InputError(f"Another adapter lies beside {self.label}. Merge one with `convert` first.")
        if (
            self.rebuilt
            or (self.merged and self.merged.config)
            or self.checkpoint.keys() != stored.checkpoint.keys()
        ):
            raise InputError(
                f"The adapter changes the tensors that {self.label} has. Merge it with `convert` first."
            )
        own = {
            key: each
            for key, each in self.checkpoint.distinct().items()
            if each is not stored.checkpoint[key]
        }
        if unfit := [
            key
            for key, each in own.items()
            if key in stored.fixed or each.shape != stored.checkpoint[key].shape
        ]:
            raise InputError(f"{unfit[0]!r} cannot be replaced in {self.label}. Merge with `convert` first.")
        return stored.rewrite(
            {key: stored.as_stored(key, each) for key, each in own.items()} | dict(changes),
            name,
            exposed=exposed,
        )


def is_merged(model: Model) -> bool:
    return isinstance(model, DerivedModel) and model.adapter is not None


def paths_with(source: Source, model: Model) -> list[str]:
    """The source's files as the model's own tree has them, with those that come from its adapter."""
    if not isinstance(model, DerivedModel):
        return source.paths()
    return sorted(filter(model.tree.has, {*source.paths(), *model.added}))


def true_model(source: Source, member: str | None, *, to_run: bool = True) -> Model:
    """As `derived_model`, in float32 so that nothing is lost.

    Codes of an unknown layout are refused in a model that is `to_run`, and else stay as they are.
    """
    try:
        return derived_model(source, member, to_run=to_run, dequantize=True, dtype=DTYPES["float32"])
    except UnfamiliarError as error:
        if to_run:
            raise
        model = derived_model(source, member, to_run=to_run, dtype=DTYPES["float32"])
        return replace(model, notes=[*model.notes, f"Its tensors are taken as they are stored. {error}"])


def derived_model(
    source: Source, member: str | None, *, to_run: bool, dequantize: bool = False, dtype: DType | None = None
) -> Model:
    """The source's model with any adapter. What changes is rounded once, to `dtype` or else to its own.

    A model that is `to_run` is the one that transformers would load, of several in a folder.
    """
    adapter = adapter_for(source, member)
    model = weights_of(source, member) if to_run or adapter else source.model(member)
    if (to_run or adapter) and (own := settings_of(model)):
        raise InputError(
            f"{source.label} is an adapter, and no whole model. Name its base, "
            f"{own.facts.base or 'which it does not give'}, as the source, and this as --adapter (in "
            "Python, adapter=)."
        )
    folder = posixpath.dirname(model.path)
    has_one_beside = not is_adapter(model) and ModelFiles(model.tree, folder).has(ADAPTER_CONFIG)
    if has_one_beside and (source.adapter or not adapter):
        model = replace(
            model, notes=[*model.notes, f"The adapter that lies beside {model.label} {NOT_APPLIED}"]
        )
    if not adapter and not (dequantize and not model.format.has_graph):
        return model
    if model.format.has_graph:
        raise InputError(
            f"An adapter is for a torch model, and {model.label} is ONNX. Merge it, and then export."
        )

    description = description_of(source, model)
    files = (
        ModelFiles(description.tree, description.folder) if description else ModelFiles(model.tree, folder)
    )
    config, checkpoint, notes = files.fields(CONFIG), model.checkpoint, list(model.notes)
    rebuilt = _rebuilt(model, files, config) if dequantize else None
    if not adapter and not rebuilt:
        return model
    if rebuilt:
        checkpoint = rebuilt.checkpoint
        notes += _rebuilt_notes(model, rebuilt)
    elif quantized.settings_in(config):
        raise InputError(
            f"{model.label} is quantised, so an adapter cannot be added to it. Add --dequantize."
        )
    usual, wide = dtype or _usual_dtype(model.checkpoint, config), set(rebuilt.rebuilt if rebuilt else ())

    def dtype_for(name: str, tensor: Tensor) -> DType:
        if name in wide:
            return usual
        return tensor.dtype if dtype is None or (to_run and tensor.dtype == DTYPES["float64"]) else dtype

    merged = None
    if adapter:
        merged = merge(checkpoint, config, adapter.weights.checkpoint, adapter.settings, dtype_for)
        checkpoint = merged.checkpoint
        notes += [*merged.notes, *([] if source.adapter else [f"The adapter in {source.label} was applied."])]
    rounded = {name: cast(name, checkpoint[name], usual) for name in wide}
    overlay = _overlay(
        files, ModelFiles(model.tree, folder), _renewed(files, merged, bool(rebuilt)), adapter, notes
    )
    blobs = {posixpath.join(folder, name): blob for name, blob in overlay.items()}
    return DerivedModel(
        format=model.format,
        tree=OverlayTree(model.tree.label, blobs, model.tree),
        path=model.path,
        checkpoint=Checkpoint({**checkpoint, **rounded}, checkpoint.metadata, checkpoint.aliases),
        storages=model.storages,
        fixed=model.fixed,
        stored_axes={} if rebuilt else model.stored_axes,
        notes=notes,
        keeps_names=model.keeps_names,
        stored=model,
        added=[path for path, blob in blobs.items() if blob],
        adapter=adapter,
        merged=merged,
        rebuilt=rebuilt,
    )


def _rebuilt(model: Model, files: ModelFiles, config: Mapping[str, Any]) -> quantized.Dequantized | None:
    """None if nothing is quantised. GGUF's and torch's own quantised tensors are read as floats anyway."""
    if model.encodings:
        return None
    sidecar = files.fields(quantized.SIDECAR)
    settings = quantized.settings_in(config) or (sidecar and {"quant_method": "gptq"} | sidecar)
    with naming(model.label):
        found = quantized.dequantize(model.checkpoint, config, settings)
    return found if found.rebuilt else None


def _rebuilt_notes(model: Model, rebuilt: quantized.Dequantized) -> list[str]:
    notes = [f"Read as floats: {plural(len(rebuilt.rebuilt), 'quantised weight')} of {model.label}."]
    if rebuilt.unused:
        notes.append(
            f"It also rounds its activations as it runs, which floats do not. The scales for that, such as "
            f"{min(rebuilt.unused)!r}, were left out."
        )
    return notes


def _usual_dtype(checkpoint: Checkpoint, config: Mapping[str, Any]) -> DType:
    """That which the config gives, or else that of the largest tensor that was not quantised."""
    declared = DTYPES.get(str(text_setting(config, "dtype", "torch_dtype")))
    plain = sorted((each for each in checkpoint.values() if each.ndim), key=lambda each: -each.size)
    dtypes = (declared, *(each.dtype for each in plain), DTYPES["float32"])
    return next(each for each in dtypes if each is not None and is_float(each) and bits_of(each) >= 16)


def _renewed(files: ModelFiles, merged: Merged | None, is_rebuilt: bool) -> bytes | None:
    """Return the config that goes with the new tensors, or None if it stays as it is."""
    config, renewed = files.fields(CONFIG), files.fields(CONFIG)
    for part in text_parts(renewed):
        for key in QUANTIZATION_KEYS if is_rebuilt else ():
            part.pop(key, None)
        changes = merged.config if merged else {}
        part |= {key: value for key, value in changes.items() if key != "vocab_size" or key in part}
    encoded = encode_config(renewed)
    return encoded if config and renewed != config else None


def _overlay(
    files: ModelFiles,
    beside: ModelFiles,
    config: bytes | None,
    adapter: Adapter | None,
    notes: list[str],
) -> dict[str, Blob | None]:
    """The files `beside` the weights that change. The model's own `files` may lie elsewhere."""

    def blobs(place: ModelFiles, names: tuple[str, ...]) -> dict[str, Blob | None]:
        return {name: place.tree.blob(posixpath.join(place.path, name)) for name in names if place.has(name)}

    overlay = {} if files == beside else blobs(files, (CONFIG, "generation_config.json", *_TOKENIZER))
    overlay |= dict.fromkeys((ADAPTER_CONFIG, *ADAPTER_WEIGHTS, quantized.SIDECAR))
    if config:
        overlay[CONFIG] = BytesBlob(files.label_of(CONFIG), config)
    # A fine-tune that adds tokens or a chat template saves its tokenizer with the adapter.
    if adapter and adapter.files != files and (own := blobs(adapter.files, _TOKENIZER)):
        overlay |= dict.fromkeys(_TOKENIZER if own.keys() & _VOCABULARIES else ()) | own
        notes.append(f"The tokenizer is that of {adapter.label}.")
    return overlay
