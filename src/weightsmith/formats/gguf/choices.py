"""The types that each tensor of a GGUF file may take, and the room that they share. It reads no weights."""

import math
from collections import Counter
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
from gguf import LlamaFileType

from weightsmith.core.dtypes import DTYPES, Array, DType
from weightsmith.core.errors import InputError
from weightsmith.core.strided import StridedTensor
from weightsmith.core.units import format_bytes
from weightsmith.formats.gguf.conversion import Conversion, Converted
from weightsmith.formats.gguf.presets import OTHER_MIXES, PRESETS, preset_type
from weightsmith.formats.gguf.types import TYPE_OF, TYPES, GgufType
from weightsmith.formats.gguf.writer import FLOATS, Stored, as_floats, header_bytes
from weightsmith.quant.allocate import Candidates, least_loss_in_time
from weightsmith.quant.model import Matrix, MatrixSet, QuantizedModel
from weightsmith.quant.schemes.scheme import Scheme
from weightsmith.shrink.data_free_grid import relative_steps

_MOST_SLOWDOWN = 1.04


@dataclass(frozen=True)
class TypeChoices:
    conversion: Conversion
    sets: dict[str, MatrixSet]  # for each tensor that is rounded
    floats: dict[str, DType]  # for the others
    reasons: dict[str, str]  # why a matrix may not be as was asked

    @staticmethod
    def of(conversion: Conversion, precision: str | None, excluded: Container[str]) -> "TypeChoices":
        """Allow the type that `precision` names, or else all that fit. The `excluded` sources stay floats."""
        tensors, asked, types, floats, reasons = conversion.tensors, TYPES.get(precision or ""), {}, {}, {}
        for name, each in tensors.items():
            width, is_excluded = each.tensor.shape[-1], any(source in excluded for source in each.sources)
            fitting = [type for type in TYPES.values() if width % type.length == 0]
            if not each.is_matrix or not fitting or is_excluded:
                floats[name] = each.tensor.dtype if each.tensor.dtype in FLOATS else DTYPES["float32"]
                if each.is_matrix:
                    reasons[name] = "left out" if is_excluded else f"its rows of {width:,} fit no type"
            elif asked is None or asked in fitting:
                types[name] = [asked] if asked else fitting
            else:
                types[name] = [next(type for type in fitting if type.scheme.bits >= asked.scheme.bits)]
                reasons[name] = f"its rows of {width:,} are no multiple of {asked.length}"
        if not types:
            raise InputError(
                "There is no matrix to round: each is left out, or has rows that are no multiple of 32."
            )
        steps = relative_steps([(name, tensors[name].tensor) for name in types])
        sets = {
            name: MatrixSet(list(_matrices(tensors[name], step**-2)), [type.scheme for type in own])
            for (name, own), step in zip(types.items(), steps, strict=True)
        }
        return TypeChoices(conversion, sets, floats, reasons)

    @property
    def weights(self) -> int:
        return sum(each.tensor.size for each in self.conversion.tensors.values())

    def extent(self) -> tuple[float, float]:
        """Return the fewest and the most bits that each weight of the model can take."""
        fewest, most = (
            self._bits({n: each.schemes[end] for n, each in self.sets.items()}) for end in (0, -1)
        )
        return fewest, most

    def bits_for(self, precision: str | None, bits: float | None) -> float:
        """Return the size that was asked for, in bits a weight. Raises if that cannot be reached."""
        fewest, most = self.extent()
        if precision in PRESETS:
            return self._bits(self._preset(precision))
        if bits is not None and bits < fewest:
            size = format_bytes(fewest * self.weights / 8 + header_bytes(self.conversion))
            is_narrow = any(TYPE_OF[each.schemes[0]].length < 256 for each in self.sets.values())
            cause = " Types under 4.5 bits need rows that are a multiple of 256, and some here are not."
            raise InputError(
                f"--bits {bits:g} cannot be reached. The smallest file has --bits "
                f"{math.ceil(fewest * 100) / 100:g}, and takes {size}.{cause * is_narrow}"
            )
        return most if bits is None else bits

    def choose(self, candidates: Mapping[str, Candidates[Scheme]], bits: float) -> dict[str, Scheme]:
        """Return the schemes of least loss in so many bits, about as fast as llama-quantize's mixes."""
        mixes = map(self._preset, (*PRESETS, *OTHER_MIXES))
        costs = ((self._bits(mix), sum(map(self._time, mix, mix.values()))) for mix in mixes)
        sizes, times = zip(*sorted(costs), strict=True)
        room = round((bits - self._bits({})) * self.weights)
        return least_loss_in_time(
            candidates, room, self._time, _MOST_SLOWDOWN * float(np.interp(bits, sizes, times))
        )

    def stored(self, model: QuantizedModel) -> dict[str, Stored]:
        """Return every tensor as the writer takes it."""

        def blocks(name: str) -> Iterator[Array]:
            for matrix in self.sets[name].matrices:
                for _, band in model.codes[matrix]().in_bands():
                    yield TYPE_OF[band.scheme].pack(band).reshape(-1)

        tensors = self.conversion.tensors
        return {name: as_floats(tensors[name], dtype) for name, dtype in self.floats.items()} | {
            name: Stored(TYPE_OF[scheme].id, tensors[name].tensor.shape, partial(blocks, name))
            for name, scheme in model.schemes.items()
        }

    def file_type(self, precision: str | None, model: QuantizedModel) -> LlamaFileType:
        """Return the label that programs show: the one asked for, or else the type with the most bytes."""
        if precision in TYPES:
            return TYPES[precision].file_type
        if precision in PRESETS:
            return LlamaFileType[f"MOSTLY_{precision}"]
        sizes = Counter[GgufType]()
        for name, scheme in model.schemes.items():
            sizes[TYPE_OF[scheme]] += round(self.sets[name].size * scheme.bits)
        return sizes.most_common(1)[0][0].file_type

    def _preset(self, preset: str) -> dict[str, Scheme]:
        return {name: preset_type(preset, name, self.conversion).scheme for name in self.sets}

    def _bits(self, schemes: Mapping[str, Scheme]) -> float:
        """Return the bits for each weight of the whole model: those of the floats, and of these schemes."""
        tensors = self.conversion.tensors
        floats = sum(8 * as_floats(tensors[name], dtype).nbytes for name, dtype in self.floats.items())
        return (
            floats + sum(self.sets[name].size * each.bits for name, each in schemes.items())
        ) / self.weights

    def _time(self, name: str, scheme: Scheme) -> float:
        """Return the time for a token, which meets two experts at most, and only looks up an embedding."""
        if name == "token_embd.weight" and "output.weight" in self.conversion.tensors:
            return 0
        return sum(each.weights.size for each in self.sets[name].matrices[:2]) * TYPE_OF[scheme].time


def _matrices(converted: Converted, importance: float) -> Iterator[Matrix]:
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
        yield Matrix(weights, source, expert, converted.rows, converted.is_transposed, importance)
