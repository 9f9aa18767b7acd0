"""The statistics file: safetensors, with a manifest in its metadata. docs/calibration.md specifies it."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from weightsmith.codecs.triangles import from_triangle, join_hessian, split_hessian, to_triangle
from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.dtypes import DTYPES, Array, is_float
from weightsmith.core.errors import InputError
from weightsmith.core.fingerprint import Fingerprint
from weightsmith.core.tensor import ArrayTensor, Tensor, rows_of
from weightsmith.formats import safetensors
from weightsmith.formats.identities import TensorFinder, identities_of
from weightsmith.formats.model import Model
from weightsmith.formats.pieces import chunks_of
from weightsmith.quant.stacks import ROUTE_TYPE, PooledStatistics
from weightsmith.quant.statistics import LayerStatistics, Layout
from weightsmith.storage.locations import Location, locate
from weightsmith.storage.outputs import Output

SUFFIX = ".stats"
VERSION = 3
_MANIFEST = "weightsmith.statistics"
_OPTIONAL = ("sensitivity", "coupling")
_POOLED = ("mean", "deviations", "correlation", "vectors")  # which serve all groups, if there are vectors
_REMAKE = "Make it again with `weightsmith calibrate`."


def encode_layers(layers: Mapping[str, LayerStatistics]) -> Checkpoint:
    """Return a part of a statistics file, which may be kept as safetensors until the whole is written."""
    arrays: dict[str, Tensor] = {}
    inputs: dict[object, dict[str, str]] = {}  # the fields of the layers that share a Hessian

    def store(name: str, **parts: Array | None) -> dict[str, str]:
        found = {part: array for part, array in parts.items() if array is not None}
        arrays.update({f"{name}/{part}": ArrayTensor(array) for part, array in found.items()})
        return {part: f"{name}/{part}" for part in found}

    entries = {}
    for name, layer in layers.items():
        key = layer.hessian.__array_interface__["data"], layer.hessian.shape
        vectors, routes = (
            (layer.vectors, layer.routes) if isinstance(layer, PooledStatistics) else (None, None)
        )
        if key not in inputs:
            deviations, correlation = split_hessian(layer.hessian, layer.mean)
            inputs[key] = store(
                name, mean=layer.mean, deviations=deviations, correlation=correlation, vectors=vectors
            )
        coupling = None if layer.coupling is None else to_triangle(layer.coupling[None])[0]
        fields = {key: value for key, value in vars(layer.layout).items() if key != "shape"}
        entries[name] = (
            fields
            | {"count": layer.count}
            | inputs[key]
            | store(name, sensitivity=layer.sensitivity, coupling=coupling, routes=routes)
        )
    return Checkpoint(arrays, {_MANIFEST: json.dumps(entries)})


def join_parts(
    parts: Iterable[Checkpoint],
    identities: Mapping[str, Any],
    output: Output,
    data: Fingerprint | None = None,
) -> int:
    """Write a statistics file that was made from `data`, and return its size."""
    arrays, manifest = _joined(parts, identities)
    if data is not None:
        manifest["data"] = data.hashes
    metadata = {_MANIFEST: json.dumps(manifest, separators=(",", ":"))}
    return output.write_file(chunks_of(safetensors.write(Checkpoint(arrays, metadata))))


def _joined(parts: Iterable[Checkpoint], identities: Mapping[str, Any]) -> tuple[Checkpoint, dict[str, Any]]:
    arrays: dict[str, Tensor] = {}
    layers: dict[str, Any] = {}
    for part in parts:
        arrays |= part
        layers |= json.loads(part.metadata[_MANIFEST])
    return Checkpoint(arrays), {"version": VERSION, "weights": identities, "layers": layers}


def write_statistics(
    layers: Mapping[str, LayerStatistics],
    weights: Mapping[str, Tensor],
    output: Output,
    data: Fingerprint | None = None,
) -> int:
    """Write the layers' statistics, and return the file's size. `weights` has theirs, and may have others."""
    return join_parts([encode_layers(layers)], identities_of(weights), output, data)


@dataclass(frozen=True)
class _Entry:
    layout: Layout
    count: int
    arrays: dict[str, Tensor]


class Statistics(Mapping[str, LayerStatistics]):
    """The layers of a statistics file, by the names of a checkpoint's distinct tensors. Read on demand."""

    def __init__(self, label: str, entries: Mapping[str, _Entry]) -> None:
        self.label = label
        self._entries = entries
        # A stack's experts are read one after another.
        self._pooled = lru_cache(2)(lambda *tensors: _arrays(dict(zip(_POOLED, tensors, strict=True))))

    def __getitem__(self, name: str) -> LayerStatistics:
        return self._decoded(name, self._entries[name])

    def of_group(self, name: str, group: int) -> LayerStatistics:
        entry = self._entries[name]
        if (layout := entry.layout).groups > 1:
            whole = _POOLED if "vectors" in entry.arrays else ()
            arrays: dict[str, Tensor] = {
                part: x
                if part in whole
                else ArrayTensor(rows_of(x, group, group + 1).reshape(1, *x.shape[1:]))
                for part, x in entry.arrays.items()
                if part != "coupling"
            }
            entry = _Entry(Layout((layout.outputs, layout.inputs)), entry.count, arrays)
        return self._decoded(name, entry)

    def _decoded(self, name: str, entry: _Entry) -> LayerStatistics:
        is_pooled = "vectors" in entry.arrays
        own = {part: each for part, each in entry.arrays.items() if not (is_pooled and part in _POOLED)}
        try:
            arrays = _arrays(own)
            arrays |= self._pooled(*map(entry.arrays.get, _POOLED)) if is_pooled else {}
        except FloatingPointError:
            raise InputError(
                f"{self.label} is damaged: the statistics of {name!r} are not finite. {_REMAKE}"
            ) from None
        if "coupling" in arrays and "correlation" in entry.arrays:
            arrays["coupling"] = from_triangle(arrays["coupling"][None], entry.layout.outputs)[0]
        if "sensitivity" in arrays and (arrays["sensitivity"] < 0).any():
            raise InputError(f"{self.label} is damaged: a sensitivity of {name!r} is negative. {_REMAKE}")
        if is_pooled:
            return PooledStatistics(layout=entry.layout, count=entry.count, **arrays).apart()
        return LayerStatistics(layout=entry.layout, count=entry.count, **arrays)

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


def _arrays(tensors: Mapping[str, Tensor]) -> dict[str, Array]:
    """Read fields, with the Hessian joined from its own."""
    arrays = {part: tensor.numpy() for part, tensor in tensors.items()}
    arrays |= {x: a.astype(np.float32, copy=False) for x, a in arrays.items() if is_float(a.dtype)}
    if not all(np.isfinite(array).all() for array in arrays.values()):
        raise FloatingPointError
    if "correlation" in arrays:
        arrays["hessian"] = join_hessian(arrays.pop("deviations"), arrays.pop("correlation"), arrays["mean"])
    return arrays


def open_statistics(location: Location, model: Model) -> Statistics:
    """Return the statistics at a location, which must have been made from the weights of `model`."""
    return _statistics(*_read_manifest(location), model)


def fingerprint_in(location: Location) -> Fingerprint | None:
    """Return the fingerprint of the data that statistics were made from, if they record one."""
    label, _, manifest = _read_manifest(location)
    match manifest.get("data"):
        case None:
            return None
        case [*hashes] if all(isinstance(each, int) for each in hashes):
            return Fingerprint.of(hashes)
    raise InputError(f"{label} is damaged: the fingerprint of its data cannot be read. {_REMAKE}")


def statistics_in(parts: Iterable[Checkpoint], identities: Mapping[str, Any], model: Model) -> Statistics:
    """Return what `open_statistics` would, for parts that need never be joined."""
    arrays, manifest = _joined(parts, identities)
    found: dict[str, _Entry] = {}
    for name, fields in manifest["layers"].items():
        entry = _entry(fields, model.checkpoint[name].shape, arrays, VERSION)
        found.setdefault(model.checkpoint.aliases.get(name, name), entry)
    return Statistics("The calibration", found)


def _statistics(label: str, arrays: Checkpoint, manifest: Mapping[str, Any], model: Model) -> Statistics:
    try:
        weights = {name: (tuple(each["shape"]), each["digest"]) for name, each in manifest["weights"].items()}
        entries = {
            name: _entry(each, weights[name][0], arrays, manifest["version"])
            for name, each in manifest["layers"].items()
        }
    except (KeyError, TypeError, ValueError, AttributeError, IndexError, ZeroDivisionError):
        raise InputError(f"{label} is damaged: its manifest does not fit its arrays. {_REMAKE}") from None

    checkpoint = model.checkpoint
    finder = TensorFinder(checkpoint)
    found: dict[str, _Entry] = {}
    for name in dict.fromkeys([*entries, *weights]):
        match = finder.find(name, *weights[name]) if name in entries or name in checkpoint else name
        entry = entries.get(name)
        # An export stores a linear layer's weight transposed.
        is_unmatched = match is None or (name in checkpoint and match != name)
        if is_unmatched and (turned := finder.find(name, *weights[name], transposed=True)):
            match, entry = turned, entry and replace(entry, layout=entry.layout.transpose())
        if match is None or (name in checkpoint and match != name):
            fault = "differs from the one in" if name in checkpoint else "is not in"
            raise InputError(
                f"{label} was made from other weights: its tensor {name!r} {fault} {model.label}. "
                "Run `weightsmith calibrate` on this model."
            )
        if entry:
            found.setdefault(checkpoint.aliases.get(match, match), entry)
    return Statistics(label, found)


def _read_manifest(location: Location) -> tuple[str, Checkpoint, dict[str, Any]]:
    tree, path = locate(location)
    blob = tree.blob(path) if path else None
    label = blob.label if blob else tree.label
    is_container = blob is not None and safetensors.recognises(blob.head(64), blob)
    arrays = safetensors.read(tree, path).checkpoint if path and is_container else Checkpoint({})
    if _MANIFEST not in arrays.metadata:
        raise InputError(
            f"{label} is not a statistics file. Make one with `weightsmith calibrate`. One from "
            "llama-imatrix goes to `quantize --imatrix`."
        )
    try:
        manifest = json.loads(arrays.metadata[_MANIFEST])
        version = manifest["version"]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise InputError(f"{label} is damaged: its manifest cannot be read. {_REMAKE}") from None
    if version not in range(1, VERSION + 1):
        raise InputError(
            f"{label} is a statistics file of version {version}, and this release reads up to {VERSION}. "
            "Upgrade Weightsmith."
        )
    return label, arrays, manifest


def _entry(fields: Mapping[str, Any], shape: tuple[int, ...], arrays: Checkpoint, version: int) -> _Entry:
    layout = Layout(shape, int(fields["groups"]), bool(fields["transposed"]), bool(fields.get("stacked")))
    groups, outputs, inputs = layout.groups, layout.outputs, layout.inputs
    if groups < 1 or groups * outputs * inputs != math.prod(shape) or fields["count"] < 1:
        raise ValueError
    hessians = 1 if (is_pooled := version > 2 and "vectors" in fields) else groups
    shapes: dict[str, tuple[int, ...]] = {"mean": (hessians, inputs), "sensitivity": (groups, outputs)}
    integers = {}
    if version == 1:
        shapes |= {"covariance": (groups, inputs, inputs), "coupling": (outputs, outputs)}
    else:
        shapes |= {
            "deviations": (hessians, inputs),
            "correlation": (hessians, math.comb(inputs, 2)),
            "coupling": (math.comb(outputs, 2),),
        }
        integers = {"correlation": DTYPES["int16"], "coupling": DTYPES["int16"], "routes": ROUTE_TYPE}
    if is_pooled:
        count = arrays[fields["vectors"]].shape[0]
        shapes |= {"vectors": (count, inputs), "routes": (groups, count)}
    parts = {part: arrays[fields[part]] for part in shapes if part in fields or part not in _OPTIONAL}
    for part, tensor in parts.items():
        is_typed = tensor.dtype == integers[part] if part in integers else is_float(tensor.dtype)
        if tensor.shape != shapes[part] or not is_typed:
            raise ValueError
    if version == 1:
        parts["hessian"] = parts.pop("covariance")
    return _Entry(layout, int(fields["count"]), parts)
