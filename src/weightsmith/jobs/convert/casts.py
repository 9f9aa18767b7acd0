"""Which tensors a conversion gives a new dtype, and which of them that ruins."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from weightsmith.core.casts import cast
from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.dtypes import DTYPES, DType, bits_of, dtype_named, is_float, name_of
from weightsmith.core.errors import InputError, UsageError
from weightsmith.core.notes import note
from weightsmith.core.patterns import Filter
from weightsmith.core.roles import WEIGHT_ROLES, role_of
from weightsmith.core.strided import stored_order, transpose
from weightsmith.core.tensor import Role, Tensor
from weightsmith.core.units import plural
from weightsmith.evaluation.usability import hurt_by_rounding
from weightsmith.formats.model import Model
from weightsmith.formats.table import Format
from weightsmith.shrink.error import Error, tensor_error
from weightsmith.steps.selection.select import CAST, select_tensors

# The other float types mean nothing without a tensor of scales, or are themselves scales.
_CAST_TARGETS = [n for n, t in DTYPES.items() if is_float(t) and bits_of(t) >= 8 and n != "float8_e8m0fnu"]
_GLIMPSE = 4096  # values
_MOST_FLUSHED = 0.05  # of a weight that is never negative; more, and it is taken for a second moment
_SPARED = {
    Role.QUANTIZED: "quantised codes and scales, which mean something only as they are",
    Role.OPTIMIZER: "optimiser state, which training needs exact",
    Role.NORMALIZATION: "variances or the like, which are never negative, and would be flushed to 0",
}


@dataclass(frozen=True)
class Casts:
    format: Format
    dtype: DType | None
    names: list[str]
    spares_codes: bool
    hurt: dict[str, str]

    @staticmethod
    def of(tensors: Mapping[str, Tensor], asked: DType | None, format: Format) -> "Casts":
        """Plan the casts. If there may be any, the tensors must come from `with_roles_marked`."""
        if (dtype := _only_float(format, asked)) is None:
            return Casts(format, None, [], False, {})
        spared: dict[str, Role] = {}
        errors: dict[str, Error] = {}
        for name, tensor in tensors.items():
            is_wider = bits_of(dtype) >= 32 and bits_of(dtype) > bits_of(tensor.dtype)
            if tensor.usage.role is Role.QUANTIZED and format.only_float is None:
                spared[name] = Role.QUANTIZED
            elif not is_float(tensor.dtype) or tensor.dtype == dtype:
                continue
            elif tensor.usage.role is Role.OPTIMIZER and not is_wider:
                spared[name] = Role.OPTIMIZER
            elif _is_flushed(name, tensor, error := underflow_of(name, tensor, dtype)):
                spared[name] = Role.NORMALIZATION
            else:
                errors[name] = error
        if spared and format.only_float is not None:
            name = min(spared)
            raise InputError(
                f"a {format.name.upper()} file holds its floats as {dtype}, and {name!r} is "
                f"{_SPARED[spared[name]]}. Leave it out with --key or --exclude, or choose another format."
            )
        for role, what in _SPARED.items():
            if names := [name for name in spared if spared[name] is role]:
                note(f"Not cast: {plural(len(names), 'tensor')}, such as {min(names)!r}, taken for {what}.")
        return Casts(format, dtype, list(errors), Role.QUANTIZED in spared.values(), hurt_by_rounding(errors))

    def applied(self, checkpoint: Checkpoint) -> Checkpoint:
        if self.dtype is None or self.format.only_float is not None:  # then the writer does its own casting
            return checkpoint
        casts = {name: cast(name, checkpoint[name], self.dtype) for name in self.names}
        return Checkpoint({**checkpoint, **casts}, checkpoint.metadata, checkpoint.aliases)


def cast_target(dtype: object) -> DType:
    target = dtype_named(dtype.__name__ if isinstance(dtype, type) else str(dtype))
    if name_of(target) not in _CAST_TARGETS:
        raise UsageError(
            f"--dtype takes one of {', '.join(_CAST_TARGETS)}, not {name_of(target)}. "
            "For fewer bits or for integers, use pack --bits or quantize."
        )
    return target


def with_roles_marked(model: Model) -> dict[str, Tensor]:
    """Return the distinct tensors, with codes and optimiser state marked as such.

    The mark survives rules.
    """
    selection = select_tensors(model, Filter(), CAST)
    roles = {name: Role.QUANTIZED for name, why in selection.left.items() if why == Role.QUANTIZED}
    roles |= dict.fromkeys(selection.optimizer, Role.OPTIMIZER)
    return {
        name: tensor.with_usage(replace(tensor.usage, role=roles.get(name)))
        for name, tensor in model.checkpoint.distinct().items()
    }


def underflow_of(name: str, tensor: Tensor, dtype: DType) -> Error:
    """Return the error of a cast, if values too small for `dtype` may ruin the tensor, and else none.

    Most weights show at a glimpse that they are signed, and far larger than all that could be lost.
    """
    least = float(ml_dtypes.finfo(dtype).smallest_subnormal)
    if not tensor.size or least <= float(ml_dtypes.finfo(tensor.dtype).smallest_subnormal):
        return Error()
    with np.errstate(all="ignore"):
        glimpse = transpose(tensor, stored_order(tensor)).read(0, min(tensor.size, _GLIMPSE)).astype(float)
        if glimpse.min() < 0 and np.linalg.norm(glimpse) > 2 * least * math.sqrt(tensor.size):
            return Error()
    return tensor_error(tensor, cast(name, tensor, dtype))


def _is_flushed(name: str, tensor: Tensor, error: Error) -> bool:
    """Return whether a cast zeroes a variance or a scale, whose smallest values matter as much as any."""
    most = _MOST_FLUSHED * error.count if role_of(name, tensor) in WEIGHT_ROLES else 0
    return not error.is_signed and error.vanished > most


def _only_float(format: Format, target: DType | None) -> DType | None:
    if format.only_float is None:
        return target
    if target is not None and target != format.only_float:
        raise UsageError(
            f"A {format.name.upper()} file holds its floats as {format.only_float}, not {name_of(target)}. "
            "Leave out --dtype."
        )
    return format.only_float
