"""The types that each tensor of a GGUF file may take, and the room that they share. It reads no weights."""

import math
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from gguf import LlamaFileType

from weightsmith.core.dtypes import Array
from weightsmith.core.errors import InputError
from weightsmith.core.strided import StridedTensor
from weightsmith.formats.gguf.conversion import Conversion
from weightsmith.formats.gguf.parts import Converted, Stored
from weightsmith.formats.gguf.presets import HEAD, PACERS, PRESETS, SMALL_PRESETS, TABLES, preset_types
from weightsmith.formats.gguf.types import SUPER_BLOCK, TYPE_OF, TYPES, GgufType
from weightsmith.formats.gguf.writer import header_bytes, unrounded
from weightsmith.quant.allocate import Candidates, least_loss_in_time
from weightsmith.quant.choices import LEFT_OUT, Choices
from weightsmith.quant.model import Matrix, MatrixSet, QuantizedModel
from weightsmith.quant.schemes.scheme import Scheme
from weightsmith.shrink.data_free_grid import relative_steps

_MOST_SLOWDOWN = 1.1
_LEAST_UNMEASURED = TYPES["Q5_K"]
_STEERING = "per_layer_model_proj.weight"


@dataclass(frozen=True, kw_only=True)
class TypeChoices(Choices):
    """A set is one tensor."""

    conversion: Conversion
    kept: dict[str, Stored]  # the tensors that are not rounded
    precision: str | None

    @staticmethod
    def of(
        conversion: Conversion,
        precision: str | None,
        excluded: Container[str],
        powers: Mapping[str, Array] = {},
    ) -> "TypeChoices":
        """Allow the type that `precision` names, or else all that fit.

        The `excluded` sources stay as they are. `powers` are those of an importance matrix.
        """
        tensors, asked, types, reasons = conversion.tensors, TYPES.get(precision or ""), {}, {}
        for name, each in tensors.items():
            if not each.is_matrix:
                continue
            width = each.tensor.shape[-1]
            fitting = [type for type in TYPES.values() if width % type.length == 0]
            if any(source in excluded for source in each.sources):
                reasons[name] = LEFT_OUT
            elif name == _STEERING:
                reasons[name] = "llama-quantize leaves it too"
            elif not fitting:
                reasons[name] = f"its rows of {width:,} fit no type"
            elif asked is None or asked in fitting:
                types[name] = [asked] if asked else fitting
                if precision in SMALL_PRESETS and width % SUPER_BLOCK:
                    reasons[name] = f"its rows of {width:,} are no multiple of {SUPER_BLOCK}"
            else:
                types[name] = _from(asked, width)[:1]
                reasons[name] = f"its rows of {width:,} are no multiple of {asked.length}"
        if not types:
            raise InputError(
                "There is no matrix to round: each is left out, or has rows that are no multiple of 32."
            )
        steps = relative_steps([(name, tensors[name].tensor) for name in types])
        sets = {
            name: MatrixSet(
                list(_matrices(tensors[name], step**-2, powers.get(name))), [t.scheme for t in own]
            )
            for (name, own), step in zip(types.items(), steps, strict=True)
        }
        kept = {name: unrounded(each) for name, each in tensors.items() if name not in sets}
        return TypeChoices(
            conversion=conversion,
            precision=precision,
            sets=sets,
            kept=kept,
            reasons=reasons,
            weights=sum(each.tensor.size for each in tensors.values()),
            kept_bytes=sum(each.nbytes for each in kept.values()),
            vocabulary=(*TABLES, HEAD),
        )

    def sparing(self, unmeasured: Iterable[str]) -> "TypeChoices":
        """Allow only safe types for matrices that no data reached, though it reached the others."""
        limited = {}
        for name in unmeasured:
            own = self.sets[name]
            safe = [each.scheme for each in _from(_LEAST_UNMEASURED, own.matrices[0].weights.shape[1])]
            limited[name] = replace(own, schemes=[each for each in own.schemes if each in safe] or safe[:1])
        return Choices.sparing(replace(self, sets=self.sets | limited), limited)

    def bits_for(self, bits: float | None) -> float:
        """Return the size that was asked for, in bits a weight. Raises if that cannot be reached."""
        if self.precision in PRESETS:
            return self.bits_of(self._preset(self.precision))
        is_narrow = any(TYPE_OF[each.schemes[0]].length < SUPER_BLOCK for each in self.sets.values())
        cause = " Types under 4.5 bits need rows that are a multiple of 256, and some here are not."
        return self.reachable(bits, header_bytes(self.conversion), cause * is_narrow)

    def choose(self, candidates: Mapping[str, Candidates[Scheme]], bits: float) -> dict[str, Scheme]:
        """Return the schemes of least loss in so many bits, about as fast as llama-quantize's mixes."""
        mixes = map(self._preset, [self.precision] if self.precision in PRESETS else PACERS)
        costs = ((self.bits_of(mix), sum(map(self._time, mix, mix.values()))) for mix in mixes)
        sizes, times = zip(*sorted(costs), strict=True)
        most = _MOST_SLOWDOWN * float(np.interp(bits, sizes, times))
        return least_loss_in_time(self._weighed(candidates), self._room(bits), self._time, most)

    def stored(self, model: QuantizedModel) -> dict[str, Stored]:
        """Return every tensor as the writer takes it."""

        def blocks(name: str) -> Iterator[Array]:
            for matrix in self.sets[name].matrices:
                for _, band in model.codes[matrix]().in_bands():
                    yield TYPE_OF[band.scheme].pack(band).reshape(-1)

        tensors = self.conversion.tensors
        stored = self.kept | {
            name: Stored(TYPE_OF[scheme].id, tensors[name].tensor.shape, partial(blocks, name))
            for name, scheme in model.schemes.items()
        }
        # To round a tensor to the type that it has would only add a loss.
        return stored | {
            name: old
            for name, each in tensors.items()
            if (old := each.stored) and old.type == stored[name].type and name not in model.refitted
        }

    def file_type(self, model: QuantizedModel) -> LlamaFileType:
        """Return the label that programs show: the one asked for, or else the type with the most bytes."""
        if (precision := self.precision) in TYPES:
            return TYPES[precision].file_type
        if precision in PRESETS:
            return LlamaFileType[f"MOSTLY_{precision}"]
        sizes = Counter[GgufType]()
        for name, scheme in model.schemes.items():
            sizes[TYPE_OF[scheme]] += round(self.sets[name].size * scheme.bits)
        return sizes.most_common(1)[0][0].file_type

    def _preset(self, preset: str) -> dict[str, Scheme]:
        types = preset_types(preset, self.conversion)
        return {name: types[name].scheme for name in self.sets}

    def _time(self, name: str, scheme: Scheme) -> float:
        return weights_met(self.conversion, name) * TYPE_OF[scheme].time


def weights_met(conversion: Conversion, name: str) -> int:
    """Return how many of a tensor's weights a token meets: only some experts, and none of a table."""
    if name in TABLES[HEAD not in conversion.tensors :]:
        return 0
    tensor, used = conversion.tensors[name].tensor, conversion.setting("expert_used_count")
    return tensor.size // tensor.shape[0] * used if "exps" in name and used else tensor.size


def _from(least: GgufType, width: int) -> list[GgufType]:
    """Return the types that fit rows of this width, and have no fewer bits."""
    return [t for t in TYPES.values() if width % t.length == 0 and t.scheme.bits >= least.scheme.bits]


def _matrices(converted: Converted, importance: float, powers: Array | None) -> Iterator[Matrix]:
    """Yield a tensor as one matrix, or as one for each expert."""
    tensor, sources = converted.tensor, converted.sources
    shape = tensor.shape[-2:]
    for number in range(math.prod(tensor.shape[:-2])):
        weights = (
            StridedTensor(tensor, number * math.prod(shape), shape, (shape[1], 1))
            if tensor.ndim > 2
            else tensor
        )
        source, expert = (sources[number], 0) if len(sources) > 1 else (sources[0], number)
        power = None if powers is None else powers[number]
        yield Matrix(
            weights,
            source,
            expert,
            converted.rows,
            converted.is_transposed,
            importance,
            power,
            converted.columns,
        )
