"""Writing one source as an archive, with whatever changes, and measuring what they cost."""

from collections.abc import Callable
from dataclasses import dataclass

from weightsmith.archive.coding import as_real, block_ranges, encode_range
from weightsmith.archive.writer import Base, Cargo, Packed, write_archive
from weightsmith.core.dtypes import Array
from weightsmith.core.parallel import ordered_map
from weightsmith.core.progress import progress
from weightsmith.core.tensor import Tensor
from weightsmith.jobs.pack.parts import Changes, Key, files_of
from weightsmith.shrink.error import Error, array_error, tensor_error
from weightsmith.sources.chains import LinkedArchive
from weightsmith.sources.source import Source
from weightsmith.storage.outputs import Output

_SAMPLED_SHARE = 8  # an estimate codes one block in this many, and at least one of each tensor


@dataclass(frozen=True)
class Attempt:
    """An archive that was written, and the error of each tensor that it changed."""

    packed: Packed
    errors: dict[Key, Error]
    kept: bool


class _Discard(Exception):
    pass


@dataclass(frozen=True)
class Packer:
    source: Source
    output: Output
    base: Base | None
    use_golomb: bool
    threads: int

    def write(
        self, changes: Changes, originals: Changes, keep: Callable[[Packed], bool] = lambda packed: True
    ) -> Attempt:
        """Write the archive. It gets its name only if `keep` says so."""
        source = self.source
        tally = _Tally(changes, originals)
        was_lossy = isinstance(source.tree, LinkedArchive) and source.tree.index.lossy
        cargo = Cargo(
            name=source.name,
            entry=source.entry,
            files=files_of(source, changes),
            empty_folders=source.tree.empty_folders() if source.entry is None else [],
            lossy=bool(changes) or was_lossy,
            base=self.base,
            use_golomb=self.use_golomb,
            observe=tally.observe if changes else None,
        )
        try:
            with self.output.file() as stream, progress("Packing", source.size) as advance:
                packed = write_archive(cargo, stream.write, self.threads, advance)
                if not keep(packed):
                    raise _Discard
        except _Discard:
            return Attempt(packed, {}, kept=False)
        return Attempt(packed, tally.errors(), kept=True)

    def estimate(self, tensors: Changes) -> float:
        """About the bytes that the tensors' blocks would take."""
        matcher = self.base.tensors.matcher() if self.base else None
        samples = []
        for key, tensor in tensors.items():
            reference = matcher.match(key.model, key.name, tensor) if matcher else None
            ranges = block_ranges(real := as_real(tensor))
            chosen = ranges[min(len(ranges), _SAMPLED_SHARE) // 2 :: _SAMPLED_SHARE]
            weight = real.size / (sum(stop - start for start, stop in chosen) or 1)
            samples += [(weight, (real, start, stop, reference, self.use_golomb)) for start, stop in chosen]
        total = 0.0
        with progress("Sizing", len(samples)) as advance:
            for size in ordered_map(lambda s: s[0] * len(encode_range(*s[1])[0]), samples, self.threads):
                total += size
                advance(1)
        return total


class _Tally:
    """Measures each block's error while the block is at hand."""

    def __init__(self, changes: Changes, originals: Changes) -> None:
        self._changes = changes
        self._originals = originals
        self._keys = {id(tensor): key for key, tensor in changes.items()}
        self._blocks: dict[Key, dict[int, Error]] = {key: {} for key in changes}

    def observe(self, tensor: Tensor, start: int, values: Array) -> None:
        if key := self._keys.get(id(tensor)):
            original = self._originals[key].read(start, start + values.size)
            self._blocks[key][start] = array_error(original, values, quick=True)

    def errors(self) -> dict[Key, Error]:
        """Summed in order, whichever thread came first. What was not stored as a tensor is measured now."""
        return {
            key: sum((blocks[start] for start in sorted(blocks)), Error())
            if blocks
            else tensor_error(self._originals[key], self._changes[key])
            for key, blocks in self._blocks.items()
        }
