"""The files that a converted model's folder gets beside its weights."""

import posixpath

from weightsmith.core.dtypes import DType, bits_of, name_of
from weightsmith.core.errors import InputError
from weightsmith.core.notes import note
from weightsmith.formats.configs import CONFIG, DTYPE_KEYS, ModelFiles, encode_config, objects_in
from weightsmith.formats.model import Files, Model
from weightsmith.formats.pieces import whole
from weightsmith.sources.companions import companions_alone
from weightsmith.sources.derived import is_merged, paths_with
from weightsmith.sources.source import Source
from weightsmith.steps.loader_names import stem_in_folder


def files_beside(source: Source, model: Model, dtype: DType | None) -> Files:
    """Return the model's companions, with a config that gives the new `dtype`."""
    folder = posixpath.dirname(model.path)
    companions = companions_alone(
        model.tree, paths_with(source, model), folder, model.storages, has_card=not is_merged(model)
    )
    companions.note_left()
    files: Files = {
        posixpath.relpath(each, folder or "."): [whole(model.tree.blob(each))] for each in companions.kept
    }
    if CONFIG not in files:
        if stem_in_folder(model.path, files) == "model":  # or else it is another library's
            note(f"The folder has no {CONFIG}, which transformers needs to load it.")
    elif dtype is not None and (config := _config_with_dtype(ModelFiles.beside(model), dtype)):
        files[CONFIG] = [config]
        note(f"{CONFIG} now gives the dtype {name_of(dtype)}.")
    return files


def _config_with_dtype(files: ModelFiles, dtype: DType) -> bytes | None:
    """Return the config with a new dtype, to which transformers casts the weights, or None to keep it."""
    try:
        config = files.fields(CONFIG)
    except InputError:
        return None
    others = [each for each in ("float64", "float32", "float16", "bfloat16") if each != name_of(dtype)]
    stale = [(part, key) for part in objects_in(config) for key in DTYPE_KEYS if part.get(key) in others]
    for part, key in stale:
        part[key] = name_of(dtype)
    return encode_config(config) if stale and bits_of(dtype) >= 16 else None  # it builds no model in 8 bits
