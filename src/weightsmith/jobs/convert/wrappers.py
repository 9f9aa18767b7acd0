"""Undoing what training did to a model's names: nesting, wrapper modules and pruning masks."""

from collections.abc import Callable, Collection, Sequence
from typing import TypeAlias

from weightsmith.core.dtypes import Array
from weightsmith.core.errors import InputError
from weightsmith.core.notes import note
from weightsmith.core.patterns import suggest
from weightsmith.core.tensor import ComputedTensor, Tensor
from weightsmith.core.units import plural
from weightsmith.core.wrappers import unwrapped

Tensors: TypeAlias = dict[str, Tensor]

_MOST_KEYS_SHOWN = 10


def names_under(key: str | None, names: Collection[str]) -> list[str]:
    """Return the names at or below the dotted path `key`."""
    if key is None:
        return list(names)
    prefix = _as_prefix(key)
    if found := [name for name in names if f"{name}.".startswith(prefix)]:
        return found
    tops = list(dict.fromkeys(name.partition(".")[0] for name in names))
    hint = f" Its keys are: {', '.join(tops)}." if 0 < len(tops) <= _MOST_KEYS_SHOWN else ""
    near = suggest(key, names) if "." in key or not hint else ""
    raise InputError(f"no tensor lies under the key {key!r}.{near}{hint}")


def strip_key(tensors: Tensors, key: str | None) -> Tensors:
    """Remove `key` from the start of each name. A tensor at the key itself keeps its name."""
    return tensors if key is None else _renamed(tensors, lambda name: name.removeprefix(_as_prefix(key)))


def strip_prefixes(tensors: Tensors, prefixes: Sequence[str], keep_wrappers: bool) -> Tensors:
    """Remove each of `prefixes` from the names that start with it, and then the wrappers that torch adds."""
    for prefix in map(_as_prefix, prefixes):
        if not any(name.startswith(prefix) for name in tensors):
            raise InputError(f"no name starts with {prefix!r}.{suggest(prefix[:-1], tensors)}")
        tensors = _without_prefix(tensors, prefix)
    plain, found = unwrapped(tensors)
    if keep_wrappers and not found:
        note("--keep-wrappers had no effect: the names have no wrapper.")
    if keep_wrappers or not found:
        return tensors
    wrappers = " and ".join(f"'{wrapper}.'" for wrapper in found)
    note(f"Removed {wrappers} from the names. --keep-wrappers leaves them as they were.")
    return _renamed(tensors, plain.__getitem__)


def masked_names(tensors: Tensors) -> list[str]:
    """Return each NAME that torch.nn.utils.prune has replaced with NAME_orig and NAME_mask."""
    stems = (name.removesuffix("_orig") for name in tensors if name.endswith("_orig"))
    return [stem for stem in stems if f"{stem}_mask" in tensors]


def fold_masks(tensors: Tensors) -> Tensors:
    """Replace each masked pair by its product, under the name that the plain model uses."""
    stems = {f"{stem}_orig": stem for stem in masked_names(tensors)}
    masks = {f"{stem}_mask" for stem in stems.values()}
    folded = {
        name: _product(stems[name], tensor, tensors[f"{stems[name]}_mask"]) if name in stems else tensor
        for name, tensor in tensors.items()
        if name not in masks
    }
    done = f"Folded {plural(len(stems), 'pruning mask')}."
    note(done if stems else "--fold-masks had no effect: no tensor has a pruning mask.")
    return _renamed(folded, lambda name: stems.get(name, name))


def _product(name: str, values: Tensor, mask: Tensor) -> Tensor:
    if values.shape != mask.shape:
        raise InputError(
            f"{name!r} has values of shape {list(values.shape)} and a mask of shape {list(mask.shape)}. "
            "Convert it without --fold-masks."
        )

    def read(start: int, stop: int) -> Array:
        product: Array = values.read(start, stop) * mask.read(start, stop).astype(values.dtype)
        return product

    return ComputedTensor(values.dtype, values.shape, read)


def _as_prefix(path: str) -> str:
    return path.removesuffix(".") + "."


def _without_prefix(tensors: Tensors, prefix: str) -> Tensors:
    return _renamed(tensors, lambda name: name.removeprefix(prefix))


def _renamed(tensors: Tensors, new_name: Callable[[str], str]) -> Tensors:
    old_names: dict[str, str] = {}
    for old in tensors:
        new = new_name(old)
        if old_names.setdefault(new, old) != old:
            raise InputError(
                f"{old_names[new]!r} and {old!r} would both be named {new!r}. Leave one out with --exclude."
            )
    return {new: tensors[old] for new, old in old_names.items()}
