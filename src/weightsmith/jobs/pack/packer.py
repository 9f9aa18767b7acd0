"""Writing one source as an archive, with whatever changes, and measuring what they cost."""

from collections.abc import Callable
from dataclasses import dataclass, field

from weightsmith.archive.blocks import as_real, block_ranges, encode_range
from weightsmith.archive.writer import ArchiveContents, Base, Packed
from weightsmith.codecs.gridded import ChosenTensor
from weightsmith.core.dtypes import Array
from weightsmith.core.parallel import ordered_map
from weightsmith.core.progress import announced
from weightsmith.core.tensor import Tensor
from weightsmith.jobs.pack.parts import Changes, Key, files_of
from weightsmith.shrink.error import Error, array_error, tensor_error
from weightsmith.sources.chains import LinkedArchive
from weightsmith.sources.companions import Companions
from weightsmith.sources.source import Source
from weightsmith.steps.results import write_packed
from weightsmith.storage.locations import place_of
from weightsmith.storage.locks import require_unchanged
from weightsmith.storage.outputs import Output

_SAMPLED_SHARE = 8  # an estimate codes one block in this many, and at least one of each tensor


@dataclass(frozen=True)
class Attempt:
    """An archive that was written, and the error of each tensor that it changed."""

    packed: Packed
    errors: dict[Key, Error]
    kept: bool
    steered: Changes = field(default_factory=dict)  # rounded with error feedback


class _Discard(Exception):
    pass


@dataclass(frozen=True)
class Packer:
    source: Source
    output: Output
    base: Base | None
    use_golomb: bool
    threads: int
    moments: Changes = field(default_factory=dict)  # an optimiser's, which every attempt rounds alike
    is_run_top: bool = False
    companions: Companions | None = None  # of a derived model; a lossless archive takes every file

    @property
    def paths(self) -> list[str]:
        left = self.companions.left if self.companions else {}
        return [path for path in self.source.paths() if path not in left]

    @property
    def size(self) -> int:
        return sum(self.source.tree.blob(path).size for path in self.paths)

    def write(
        self, changes: Changes, originals: Changes, keep: Callable[[Packed], bool] | None = None
    ) -> Attempt:
        """Write the archive. It gets its name only if `keep` says so."""

        def check(packed: Packed) -> None:
            if keep and not keep(packed):
                raise _Discard(packed)
            # Where there are no locks, the base may have gone meanwhile.
            if self.base and isinstance(base := self.base.archive, LinkedArchive):
                require_unchanged(place_of(base.location), base.file)

        source = self.source
        errors = _Errors(changes)
        was_lossy = isinstance(source.tree, LinkedArchive) and source.tree.index.lossy
        contents = ArchiveContents(
            name=source.name,
            entry=source.entry,
            files=files_of(source, self.paths, {**self.moments, **changes}, self.base),
            empty_folders=[] if self.companions else source.empty_folders(),
            is_run_top=self.is_run_top or None,
            lossy=bool(changes or self.moments) or was_lossy,
            base=self.base,
            use_golomb=self.use_golomb,
            observe=errors.observe,
        )
        try:
            packed = write_packed(
                self.output, contents, self.size, self.threads, check, on_trial=keep is not None
            )
        except _Discard as discarded:
            return Attempt(discarded.args[0], {}, kept=False)
        steered = {key: tensor for key, tensor in changes.items() if isinstance(tensor, MeasuredTensor)}
        return Attempt(packed, errors.against(originals), kept=True, steered=steered)

    def estimate(self, tensors: Changes) -> float:
        """Estimate the bytes that the tensors' blocks would take."""
        matcher = self.base.tensors.matcher() if self.base else None
        samples = []
        for key, tensor in tensors.items():
            reference = matcher.match(key.model, key.name, tensor) if matcher else None
            ranges = block_ranges(real := as_real(tensor))
            chosen = ranges[min(len(ranges), _SAMPLED_SHARE) // 2 :: _SAMPLED_SHARE]
            weight = real.size / (sum(stop - start for start, stop in chosen) or 1)
            samples += [(weight, (real, start, stop, reference, self.use_golomb)) for start, stop in chosen]
        sizes = ordered_map(
            lambda sample: sample[0] * len(encode_range(*sample[1])[0]), samples, self.threads
        )
        return sum(announced("Sizing", sizes, len(samples)))


class MeasuredTensor(ChosenTensor):
    """Points whose error was measured as they were chosen."""

    error: Error


class _Errors:
    """Measures each block's error while its values are at hand."""

    def __init__(self, changes: Changes) -> None:
        self._changes = changes
        self._blocks: dict[int, dict[int, Error]] = {id(tensor): {} for tensor in changes.values()}

    def observe(self, tensor: Tensor, start: int, original: Array, values: Array) -> None:
        self._blocks[id(tensor)][start] = array_error(original, values, quick=True)

    def against(self, originals: Changes) -> dict[Key, Error]:
        return {key: self._of(tensor, originals[key]) for key, tensor in self._changes.items()}

    def _of(self, tensor: Tensor, original: Tensor) -> Error:
        if isinstance(tensor, MeasuredTensor):
            return tensor.error
        if blocks := self._blocks[id(tensor)]:  # summed in order, whichever thread came first
            return sum((blocks[start] for start in sorted(blocks)), Error())
        return tensor_error(original, tensor)  # a repeat, or one that was not stored on a grid
