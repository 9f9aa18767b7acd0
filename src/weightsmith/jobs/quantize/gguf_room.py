"""The room that a GGUF file has: in bits a weight, on disk, or in memory beside its context."""

from functools import cached_property

from weightsmith.core.errors import InputError, UsageError
from weightsmith.core.extras import require_extra
from weightsmith.core.notes import note
from weightsmith.core.units import format_bytes, format_bytes_above
from weightsmith.formats.gguf.choices import TypeChoices
from weightsmith.formats.gguf.conversion import Conversion
from weightsmith.formats.gguf.writer import PART_BYTES, header_bytes
from weightsmith.formats.shard_writer import parse_size
from weightsmith.jobs.quantize.language import MemoryShares
from weightsmith.jobs.quantize.target import Options
from weightsmith.llama.memory import ContextMemory, context_memory

_USUAL_CONTEXT, _LONGEST_CONTEXT = 8192, 1 << 24
_SPARE = 0.025  # of the memory, since the buffers differ between builds and devices


class Room:
    def __init__(self, options: Options, conversion: Conversion, label: str, shard_bytes: int | None) -> None:
        self._options, self._conversion, self._label, self._shard_bytes = (
            options,
            conversion,
            label,
            shard_bytes,
        )
        self._size, self._fit = (None if x is None else parse_size(x) for x in (options.size, options.fit))
        if options.context is not None and not 0 < options.context <= _LONGEST_CONTEXT:
            raise UsageError(f"--context is from 1 to {_LONGEST_CONTEXT:,} tokens, not {options.context}.")

    @cached_property
    def beside(self) -> ContextMemory:
        """What llama.cpp takes beside the weights."""
        require_extra("llama", "Finding the memory that a model takes", otherwise="Without it, give --size.")
        trained = self._conversion.setting("context_length") or _USUAL_CONTEXT
        if (context := self._options.context or min(trained, _USUAL_CONTEXT)) > trained:
            note(f"The model was made for {trained:,} tokens, fewer than the context of {context:,}.")
        return context_memory(self._conversion, context, self._label)

    def bits_for(self, choices: TypeChoices) -> float:
        """Return the bits for each weight. Raises, with the least that would do, if there are too few."""
        if self._fit:
            flag, overhead, usable = "--fit", self.beside.cache + self.beside.buffers, 1 - _SPARE
        elif self._size:
            flag, overhead, usable = "--size", self._outside_tensors(self._size), 1
        else:
            return choices.bits_for(self._options.bits)
        limit, (fewest, most) = self._fit or self._size or 0, choices.extent()
        if (bits := 8 * (usable * limit - overhead) / choices.weights) < fewest:
            least = format_bytes_above((fewest * choices.weights / 8 + overhead) / usable)
            message = f"{flag} {format_bytes(limit)} cannot be reached. The smallest is {flag} {least}."
            if self._fit:
                cache = format_bytes(self.beside.cache)
                message += f" Of that, the cache takes {cache}, for --context {self.beside.context}."
            raise InputError(message)
        if bits > most:
            note(f"There is room to spare, so every matrix has the most bits. {flag} is only a bound.")
        return min(bits, most)

    def shares(self, weights: int) -> MemoryShares | None:
        if not self._fit:
            return None
        own = self.beside
        return MemoryShares(**vars(own), weights=weights, spare=self._fit - weights - own.cache - own.buffers)

    def _outside_tensors(self, size: int) -> int:
        """Return a bound on the bytes of headers and padding."""
        tensors = len(self._conversion.tensors)
        parts = min(tensors, 2 * size // self._shard_bytes + 1) if self._shard_bytes else 0
        return (
            header_bytes(self._conversion) + tensors * self._conversion.header.alignment + parts * PART_BYTES
        )
