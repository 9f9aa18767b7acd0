"""A language model as a GGUF file of floats."""

from dataclasses import dataclass

from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.dtypes import DTYPES, DType, name_of
from weightsmith.core.errors import UsageError
from weightsmith.evaluation.usability import hurt_by_rounding
from weightsmith.formats.gguf.conversion import Conversion, convert_to_gguf
from weightsmith.formats.gguf.writer import FLOATS, as_floats, gguf_files
from weightsmith.jobs.convert.casts import underflow_of
from weightsmith.sources.pretrained import Pretrained
from weightsmith.steps.destination import Destination, Written
from weightsmith.steps.results import write_gguf_files


@dataclass(frozen=True)
class FloatFile:
    conversion: Conversion
    dtype: DType  # of its matrices

    @staticmethod
    def of(pretrained: Pretrained, checkpoint: Checkpoint, name: str, dtype: DType | None) -> "FloatFile":
        """Plan the file. With no `dtype` the matrices keep theirs, or take float32 if they have several."""
        dtype = FloatFile.checked(dtype)
        conversion = convert_to_gguf(checkpoint, pretrained.files, pretrained.label, name)
        if dtype is None:
            own = {each.tensor.dtype for each in conversion.tensors.values() if each.is_matrix}
            dtype = own.pop() if len(own) == 1 and own <= FLOATS.keys() else DTYPES["float32"]
        return FloatFile(conversion, dtype)

    @staticmethod
    def checked(dtype: DType | None) -> DType | None:
        if dtype is not None and dtype not in FLOATS:
            raise UsageError(
                f"For GGUF, --dtype takes one of {', '.join(map(name_of, FLOATS))}, not {name_of(dtype)}. "
                "For fewer bits, use quantize."
            )
        return dtype

    @property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint({name: each.tensor for name, each in self.conversion.tensors.items()})

    @property
    def recast(self) -> list[str]:
        tensors = self.conversion.tensors
        return [name for name, each in tensors.items() if each.is_matrix and each.tensor.dtype != self.dtype]

    def hurt(self) -> dict[str, str]:
        tensors = self.conversion.tensors
        return hurt_by_rounding({n: underflow_of(n, tensors[n].tensor, self.dtype) for n in self.recast})

    def write(self, destination: Destination, threads: int | None) -> Written:
        conversion, output = self.conversion, destination.output
        stored = {name: as_floats(each, self.dtype) for name, each in conversion.tensors.items()}
        files = gguf_files(
            output.path.name, conversion, stored, FLOATS[self.dtype][1], destination.shard_bytes
        )
        size = write_gguf_files(output, files, sum(each.nbytes for each in stored.values()), threads)
        return Written(
            output.path if len(files) == 1 else output.path.parent / next(iter(files)), list(files), size
        )
