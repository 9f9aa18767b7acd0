"""`--optimizer-bits`: rounding the moments of Adam and its kin.

An update is the first moment over the root of the second. So the second keeps a few bits of mantissa, and the
first is rounded in steps that follow that root: every update then has about the same error.
"""

import math
from bisect import bisect_left
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from weightsmith.archive.writer import Packed
from weightsmith.codecs.grid import GRID_TYPES
from weightsmith.codecs.guided import FollowingTensor
from weightsmith.core.errors import InputError
from weightsmith.core.parallel import ordered_map
from weightsmith.core.roles import is_counter
from weightsmith.core.tensor import Role, Tensor, map_values
from weightsmith.formats.model import Model
from weightsmith.jobs.pack.packer import Packer
from weightsmith.jobs.pack.parts import Changes, Key
from weightsmith.jobs.pack.report import OptimizerPacking
from weightsmith.steps.selection.optimizer_state import adam_pairs, keep_mantissa
from weightsmith.steps.selection.roles import roles_in

_PER_BIT, _FINEST = 32, 24  # settings tried for each bit of precision, and the most bits
# The second moment gets this many bits fewer. Its error lasts for hundreds of steps, and the first's for ten.
_MANTISSA_BEHIND = 1
_MOST_ESTIMATED = 1 << 25  # values
_UPDATES = 0.01, 10  # their RMS, which for Adam is about a quarter. Adafactor's moments are no such pair.
_GLIMPSE = 1 << 14


@dataclass(frozen=True)
class _Pair:
    second: Key
    first: Key | None


@dataclass(frozen=True)
class AdamState:
    models: dict[str, Model]
    pairs: list[_Pair]
    left: dict[Key, str]  # why the rest of the state is exact
    precision: float = 0  # in bits, of which each halves the first moment's step

    @staticmethod
    def of(packer: Packer, bits: float, taken: Collection[Key]) -> "AdamState":
        """Find the most precision that takes about `bits` a value. The `taken` are rounded as weights."""
        packed = set(packer.paths)
        models = {each.path: each for each in packer.source.usable_models(parts=True) if each.path in packed}
        moments = AdamState(models, [], {})
        for model in models.values():
            moments._find(model, taken, packer.threads)
        return AdamState(
            models, moments.pairs, moments.left, moments._precision_for(packer, bits) if moments.pairs else 0
        )

    def changes(self, precision: float | None = None, pairs: list[_Pair] | None = None) -> Changes:
        precision, changes = self.precision if precision is None else precision, {}
        for pair in pairs or self.pairs:
            changes[pair.second] = map_values(
                self._stored(pair.second), partial(keep_mantissa, bits=_mantissa(precision))
            )
            if pair.first:
                changes[pair.first] = FollowingTensor(
                    self._stored(pair.first), changes[pair.second], 2**-precision
                )
        return changes

    def report(self, packed: Packed) -> OptimizerPacking:
        rounded = self.changes()
        owners = {path: model.path for model in self.models.values() for path in model.storages}
        stored = [
            (Key(owners[path], name), size)
            for (path, name), size in packed.stored.items()
            if name and path in owners
        ]
        size = sum(size for key, size in stored if key in rounded)
        values = sum(tensor.size for tensor in rounded.values())
        return OptimizerPacking(
            values=values,
            bits_per_value=8 * size / (values or 1),
            stored_bytes=size,
            second_moment_error=2.0 ** -(_mantissa(self.precision) + 1),
            first_moment_step=2**-self.precision,
            rounded=list(map(self._label, rounded)),
            left={self._label(key): why for key, why in self.left.items()},
        )

    def _find(self, model: Model, taken: Collection[Key], threads: int) -> None:
        roles = roles_in(model, transforms=False)
        state = {
            name: model.checkpoint[name]
            for name, role in roles.items()
            if role is Role.OPTIMIZER and Key(model.path, name) not in taken
        }
        left = {
            name: "counter or single value" if is_counter(name, t) else "no moment of Adam's"
            for name, t in state.items()
        }
        pairs = {second: first for second, first in adam_pairs(state).items() if state[second].size > 1}
        faults = ordered_map(lambda pair: _fault(model, *pair), pairs.items(), threads)
        sound: dict[str, str | None] = {}
        for (second, first), fault in zip(pairs.items(), faults, strict=True):
            left |= dict.fromkeys(filter(None, (second, first)), fault or "not Adam's, by its values")
            sound |= {} if fault else {second: first}
        if _are_adams([(state[first], state[second]) for second, first in sound.items() if first]):
            for second, first in sound.items():
                self.pairs.append(_Pair(Key(model.path, second), Key(model.path, first) if first else None))
            rounded = {*sound, *sound.values()}
            left = {name: why for name, why in left.items() if name not in rounded}
        self.left.update({Key(model.path, name): why for name, why in left.items()})

    def _precision_for(self, packer: Packer, bits: float) -> float:
        total = sum(self._stored(pair.second).size for pair in self.pairs)
        ranked = sorted(self.pairs, key=lambda pair: -self._stored(pair.second).size)
        stride = min(-(-total // _MOST_ESTIMATED), max(1, len(ranked) // 8))
        sample = ranked[stride // 2 :: stride]

        @cache
        def bits_at(step: int) -> float:
            changes = self.changes(step / _PER_BIT, sample)
            return 8 * packer.estimate(changes) / sum(each.size for each in changes.values())

        if not (past := bisect_left(range(_FINEST * _PER_BIT), True, key=lambda step: bits_at(step) > bits)):
            raise InputError(
                f"The optimiser state of {packer.source.label} cannot be packed in {bits:g} bits a value. "
                f"The smallest size is {math.ceil(100 * bits_at(0)) / 100:g} bits. Ask for more."
            )
        return (past - 1) / _PER_BIT

    def _stored(self, key: Key) -> Tensor:
        model = self.models[key.model]
        return model.as_stored(key.name, model.checkpoint[key.name])

    def _label(self, key: Key) -> str:
        return key.name if len(self.models) == 1 else f"{key.model}:{key.name}"


def _mantissa(precision: float) -> int:
    return max(0, math.floor(precision) - _MANTISSA_BEHIND)


def _fault(model: Model, second: str, first: str | None) -> str | None:
    """Say why a pair must stay exact."""
    names = [second, *filter(None, [first])]
    tensors = [model.as_stored(name, model.checkpoint[name]) for name in names]
    if fixed := next((model.fixed[name] for name in names if name in model.fixed), None):
        return fixed
    layouts = {
        (t.dtype, t.shape, model.stored_axes.get(name)) for name, t in zip(names, tensors, strict=True)
    }
    if len(layouts) > 1 or tensors[0].dtype not in GRID_TYPES:
        return "moments of unlike layouts, or not floats"
    with np.errstate(invalid="ignore"):
        if any(not np.isfinite(chunk).all() for tensor in tensors for chunk in tensor.chunks()):
            return "a moment holds NaN or infinity"
        if any((chunk < 0).any() for chunk in tensors[0].chunks()):
            return "negative second moment"
    # The first moment's step follows the second, so there it would become zero.
    for span in tensors[0].ranges() if first else ():
        if (is_zero := tensors[0].read(*span) == 0).any() and tensors[1].read(*span)[is_zero].any():
            return "second moment has underflowed to 0"
    return None


def _are_adams(pairs: list[tuple[Tensor, Tensor]]) -> bool:
    """Say whether the first moments are about as large as the roots of the second, as Adam's are."""
    sizes = []
    for pair in pairs:
        first, second = (each.read(0, min(each.size, _GLIMPSE)).astype(np.float64) for each in pair)
        if (second > 0).any():
            sizes.append(np.sqrt(np.mean(np.square(first[second > 0]) / second[second > 0])))
    return not sizes or bool(_UPDATES[0] < np.median(sizes) < _UPDATES[1])
