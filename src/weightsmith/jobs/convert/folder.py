"""The files that a converted model's folder gets beside its weights."""

import json
import posixpath

from weightsmith.core.blob import Blob
from weightsmith.core.dtypes import DType, bits_of, name_of
from weightsmith.core.limits import MAX_HEADER_BYTES
from weightsmith.formats.model import Files, Model
from weightsmith.formats.pieces import whole
from weightsmith.sources.companions import companions_alone, without_local_path
from weightsmith.sources.derived import is_merged, paths_with
from weightsmith.sources.pretrained import CONFIG
from weightsmith.sources.source import Source
from weightsmith.steps.loader_names import stem_in_folder


def files_beside(source: Source, model: Model, dtype: DType | None, notes: list[str]) -> Files:
    """The model's companions, with a config that gives the new `dtype`."""
    folder = posixpath.dirname(model.path)
    companions = companions_alone(
        model.tree, paths_with(source, model), folder, model.storages, has_card=not is_merged(model)
    )
    notes += companions.notes()
    blobs = {posixpath.relpath(path, folder or "."): model.tree.blob(path) for path in companions.kept}
    files: Files = {name: [whole(blob)] for name, blob in blobs.items()}
    if CONFIG not in files:
        if stem_in_folder(model.path, files) == "model":  # or else it is another library's
            notes.append(f"The folder has no {CONFIG}, which transformers needs to load it.")
    elif dtype is not None and (config := _config_with_dtype(blobs[CONFIG], dtype)):
        files[CONFIG] = [config]
        notes.append(f"{CONFIG} now gives the dtype {name_of(dtype)}.")
    return files


def _config_with_dtype(blob: Blob, dtype: DType) -> bytes | None:
    """transformers casts the weights to the dtype that this file gives. None if it needs no change."""
    if bits_of(dtype) < 16 or blob.size > MAX_HEADER_BYTES:  # it cannot build a model in 8-bit floats
        return None
    changed = False

    def renew(fields: dict[str, object]) -> dict[str, object]:
        nonlocal changed
        for key in ("dtype", "torch_dtype"):
            if fields.get(key) in ("float64", "float32", "float16", "bfloat16"):
                changed |= fields[key] != name_of(dtype)
                fields[key] = name_of(dtype)
        return without_local_path(fields)

    try:
        config = json.loads(blob.read(0, blob.size), object_hook=renew)
    except (ValueError, RecursionError):
        return None
    return json.dumps(config, indent=2).encode() + b"\n" if changed else None
