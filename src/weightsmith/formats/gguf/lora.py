"""A LoRA as llama.cpp's adapter file. Of its base it needs only the config."""

import re
from collections.abc import Callable, Iterator

import numpy as np
from gguf import MODEL_TENSOR, GGUFType, Keys

from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.dtypes import DTYPES, as_float32
from weightsmith.core.errors import InputError
from weightsmith.core.tensor import ArrayTensor, ComputedTensor, Tensor, same_values
from weightsmith.formats.adapters.modules import TensorChange, changes_in
from weightsmith.formats.adapters.names import Names
from weightsmith.formats.adapters.settings import AdapterConfig
from weightsmith.formats.configs import CONFIG, ModelFiles
from weightsmith.formats.gguf.config import Config
from weightsmith.formats.gguf.conversion import Conversion, MetadataWriter
from weightsmith.formats.gguf.families import family_of
from weightsmith.formats.gguf.family import Family
from weightsmith.formats.gguf.general import add_licence, add_name
from weightsmith.formats.gguf.parts import Converted, Part
from weightsmith.formats.gguf.tensors import gguf_name
from weightsmith.formats.modules import TOWER

_WRAPPERS = re.compile(r"^((model|language_model|transformer)\.)*")
_MERGE = "Merge it instead, with --adapter and its base as the source."
# llama.cpp multiplies by these with no regard for an adapter.
_PASSED_OVER = (MODEL_TENSOR.POS_EMBD, MODEL_TENSOR.PER_LAYER_TOKEN_EMBD, MODEL_TENSOR.PER_LAYER_MODEL_PROJ)


def convert_lora(
    adapter: Checkpoint,
    settings: AdapterConfig,
    own_files: ModelFiles,
    base: ModelFiles,
    weights: Callable[[], Checkpoint],
    name: str,
) -> Conversion:
    """Return the factors, with each one's scale folded in. The base's `weights` are seldom asked for."""
    if settings.facts.kind not in ("LoRA", "rsLoRA"):
        raise InputError(f"{settings.label} is {settings.facts.kind}, which GGUF cannot hold. {_MERGE}")
    settings.require_plain()
    family, alpha = family_of(Config.read(base, CONFIG), ()), float(settings.facts.rank or 1)
    places, tensors = dict(_places(family)), {}
    for (stored, _), change in changes_in(adapter, settings).items():
        if change.whole and not _is_unchanged(stored, change.whole, weights()):
            raise InputError(f"{settings.label} replaces {stored!r} whole, which GGUF cannot hold. {_MERGE}")
        if not change.parts:
            continue
        if TOWER.match(stored) or not (own := places.get(_WRAPPERS.sub("", stored))):
            raise InputError(
                f"{settings.label} changes {stored!r}, to which llama.cpp applies no adapter in this model. "
                f"{_MERGE}"
            )
        for target, part in own:
            a, b = _factors(change, part, settings, alpha)
            tensors[f"{target}.lora_a"] = Converted(a, (stored,), is_matrix=True)
            tensors[f"{target}.lora_b"] = Converted(b, (stored,), is_matrix=True)
    if not tensors:
        raise InputError(f"The adapter of {settings.label} has no tensors. Save it again.")
    writer = MetadataWriter(family.architecture)
    writer.add_type(GGUFType.ADAPTER)
    writer.add_string(Keys.Adapter.TYPE, "lora")
    writer.add_float32(Keys.Adapter.LORA_ALPHA, alpha)
    add_name(writer, name, False)
    add_licence(writer, own_files)
    return Conversion(tensors, [], writer.header())


def _places(family: Family) -> Iterator[tuple[str, list[tuple[str, Part]]]]:
    """Yield each matrix that may be adapted, with its tensors in GGUF. A tied table is not among them."""
    table = family.vocabulary, family.width
    parts = [(part, None, "") for part in family.outside_blocks()]
    if family.has_head and not family.config.get("tie_word_embeddings"):
        parts.append((Part(f"{family.embedding_name}.weight", MODEL_TENSOR.TOKEN_EMBD, table), None, ""))
        parts.append((Part("lm_head.weight", MODEL_TENSOR.OUTPUT, table), None, ""))
    numbered = [(x, n, f"{family.blocks_name}.{n}.") for n in range(family.blocks) for x in family.block(n)]
    found: dict[str, list[tuple[str, Part]]] = {}
    for part, block, prefix in (*parts, *numbered):
        if (
            len(part.shape) == 2
            and min(part.shape) > 1
            and not part.experts
            and part.target not in _PASSED_OVER
        ):
            found.setdefault(prefix + part.source, []).append((gguf_name(part, block), part))
    yield from found.items()


def _factors(
    change: TensorChange, part: Part, settings: AdapterConfig, alpha: float
) -> tuple[Tensor, Tensor]:
    """Return A and B, moved as the base's inputs and outputs are."""
    is_table = part.target is MODEL_TENSOR.TOKEN_EMBD
    keys = [f"lora_{'embedding_' * is_table}{letter}" for letter in "AB"]
    if sorted(change.parts) != keys or any(each.ndim != 2 for each in change.parts.values()):
        raise InputError(f"{settings.label} has more than two factors for {change.module!r}. {_MERGE}")
    a, b = (as_float32(change.parts[key].numpy()) for key in keys)
    empty = ComputedTensor(
        DTYPES["float32"], part.shape, lambda start, stop: np.zeros(stop - start, np.float32)
    )
    moved = (part.transform or (lambda each: each))(Converted(empty, ()))
    shape = part.shape[::-1] if is_table or moved.is_transposed else part.shape
    if (b.shape[0], a.shape[1]) != shape or b.shape[1] != len(a):
        raise settings.misfit(f"is for a {change.module!r} of {[b.shape[0], a.shape[1]]}, not {list(shape)}")
    b = b * np.float32(
        settings.scale_of(change.module, len(a)) * len(a) / alpha
    )  # llama.cpp applies the rest
    if not (np.isfinite(a).all() and np.isfinite(b).all()):
        raise InputError(f"{settings.label} has NaN or infinity in {change.module!r}.")
    a, b = a if moved.columns is None else a[:, moved.columns], b if moved.rows is None else b[moved.rows]
    return ArrayTensor(a.T if is_table else a), ArrayTensor(b)


def _is_unchanged(name: str, whole: Tensor, base: Checkpoint) -> bool:
    """PEFT saves a copy of an embedding that it adapts, whether or not that has changed."""
    own = Names(base).find(name)
    return own is not None and same_values(base[own], whole)
