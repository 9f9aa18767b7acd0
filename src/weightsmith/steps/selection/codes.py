"""Finding a quantised model's codes and scales by what lies together, whichever library wrote them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from weightsmith.core.dtypes import bits_of, is_float, is_integer
from weightsmith.core.roles import WEIGHT_ROLES, is_bias, is_parameter, parts_of, rank_of
from weightsmith.core.tensor import Role, Tensor

_Path = tuple[str, ...]

_FEWEST_FOR_A_SCALE = 8  # codes that share one
_SAMPLE = 1024  # values
_HUGE = 1e3
_WIDE = 2.0**14  # the top decile of magnitudes over the bottom one, which is 13 for normal values


def codes_and_scales(tensors: Mapping[str, Tensor], roles: Mapping[str, Role], declared: bool) -> set[str]:
    """Return the tensors that mean something only together, given the `roles` that each has alone.

    Some values are read, so give each tensor in its file's order. If the model's configuration has
    `declared` it quantised, less evidence will do.
    """
    paths = {name: parts_of(name) for name in tensors}
    codes = {name for name, t in tensors.items() if _may_be_codes(paths[name], t, roles[name], declared)}
    marked = {name for name in tensors if roles[name] is Role.QUANTIZED}
    # bitsandbytes can store codes as any float type, and files their description under their name.
    described = {path for name in codes | marked for path in _above(paths[name])}
    codes |= {name for name in tensors if paths[name] in described}
    # Others, such as HQQ, leave only the values to go by. A weight with no possible scale is not even read.
    floats = [name for name, t in tensors.items() if is_float(t.dtype) and not is_bias(paths[name])]
    company = Counter(_owner(paths[name]) for name in floats)
    suspects = (name for name in floats if roles[name] in WEIGHT_ROLES and company[_owner(paths[name])] > 1)
    codes.update(name for name in suspects if name not in codes and _is_packed_bits(tensors[name]))
    if declared:
        codes |= marked

    def is_spare(name: str) -> bool:
        """Return whether a tensor could be a scale. A bias vector is added after the codes are decoded."""
        tensor = tensors[name]
        is_added = is_bias(paths[name]) and rank_of(tensor) <= 1
        return is_float(tensor.dtype) and name not in codes and not is_added

    found = {name for name in codes if declared or not _is_narrow_float(tensors[name])}
    for layer, names in _layers(paths, codes | marked).items():
        own, spare = [name for name in names if name in codes], list(filter(is_spare, names))
        if not own:  # as in training for quantisation, where the weights are still floats
            is_observed = layer and not marked.isdisjoint(names)
            scales = [n for n in spare if is_observed and _is_setting(paths[n], roles[n])]
        elif layer or any(is_parameter(paths[name]) or name in marked for name in own):
            scales = [n for n in spare if layer or _fits(tensors[n], [tensors[each] for each in own], 2)]
        else:  # the top of a file holds unrelated things
            scales = [n for n in spare if _fits(tensors[n], [tensors[each] for each in own])]
        # 8-bit floats with no scale are plain values.
        if scales or not marked.isdisjoint(names):
            found.update(own, scales)
    for names in _namesakes(paths) if codes else ():
        own = [name for name in names if name in codes]
        if scales := [n for n in names if is_spare(n) and _fits(tensors[n], [tensors[each] for each in own])]:
            found.update(own, scales)
    if declared:  # such as the scales of activations and of an attention cache, which have no codes
        found.update(name for name in tensors if is_spare(name) and _is_setting(paths[name], roles[name]))
    return found


def _may_be_codes(path: _Path, tensor: Tensor, role: Role, declared: bool) -> bool:
    """Return whether a tensor could be codes, and is no mask, counter, vector or int64 table of indices."""
    if role in (Role.MASK, Role.OPTIMIZER) or is_bias(path) or tensor.size <= 1:
        return False
    if tensor.usage.role is Role.QUANTIZED:
        return True
    is_weight = any("weight" in part for part in path[-2:])
    if is_float(tensor.dtype):
        return _is_narrow_float(tensor) and rank_of(tensor) > 1
    is_packed = bits_of(tensor.dtype) <= 32 and (is_weight or rank_of(tensor) > 1)
    return is_integer(tensor.dtype) and (declared or is_packed)


def _is_packed_bits(tensor: Tensor) -> bool:
    """Return whether floats have every sign and exponent, as packed integers do and trained values do not."""
    with np.errstate(invalid="ignore"):
        values = tensor.read(0, min(tensor.size, _SAMPLE)).astype(np.float64)
    values = values[np.isfinite(values) & (values != 0)]
    if values.size < _SAMPLE // 8 or not values.min() < 0 < values.max():
        return False
    low, high = np.quantile(np.abs(values), [0.1, 0.9])
    return bool(high > _HUGE and high / _WIDE > low)


def _is_narrow_float(tensor: Tensor) -> bool:
    return is_float(tensor.dtype) and bits_of(tensor.dtype) <= 8


def _is_setting(path: _Path, role: Role) -> bool:
    """Return whether a tensor is neither a layer's own parameter nor a statistic of normalisation."""
    if role is Role.NORMALIZATION:
        return path[-1] == "scale" and "norm" not in "".join(path[-2:])
    return role not in (*WEIGHT_ROLES, Role.OPTIMIZER, Role.MASK) and not is_parameter(path)


def _fits(scale: Tensor, codes: list[Tensor], fewest: int = _FEWEST_FOR_A_SCALE) -> bool:
    """Return whether `scale` has one value for each of some equal groups of codes."""
    return scale.size > 0 and any(c.size >= fewest * scale.size and not c.size % scale.size for c in codes)


def _layers(paths: Mapping[str, _Path], quantized: set[str]) -> dict[_Path, list[str]]:
    """Return the tensors of each module. One with no weight is part of a quantised module above it."""
    owners = {name: _owner(path) for name, path in paths.items()}
    hosts = {owners[name] for name in quantized} - {()}
    whole = hosts | {owners[name] for name, path in paths.items() if is_parameter(path)}
    layers = defaultdict(list)
    for name, owner in owners.items():
        host = owner if owner in whole else next((path for path in _above(owner) if path in whole), owner)
        layers[host if host in hosts else owner].append(name)
    return layers


def _owner(path: _Path) -> _Path:
    """Return a tensor's module. The parts of a tensor subclass lie below its weight, and belong to it."""
    return path[: path.index("weight")] if "weight" in path else path[:-1]


def _above(path: _Path) -> Iterator[_Path]:
    return (path[:depth] for depth in reversed(range(1, len(path))))


def _namesakes(paths: Mapping[str, _Path]) -> Iterator[list[str]]:
    """Yield tensors of one name under different keys, as when scales have a dictionary to themselves."""
    groups = defaultdict(list)
    for name, path in paths.items():
        if len(path) > 2:
            groups[path[1:]].append(name)
    return iter(groups.values())
