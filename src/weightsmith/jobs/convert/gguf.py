"""A language model as a GGUF file of floats."""

from dataclasses import dataclass

from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.dtypes import DTYPES, DType, name_of
from weightsmith.core.errors import UsageError
from weightsmith.evaluation.usability import hurt_by_rounding
from weightsmith.formats.gguf.conversion import Conversion, convert_to_gguf
from weightsmith.formats.gguf.writer import FLOATS, as_floats, write_gguf
from weightsmith.jobs.convert.casts import underflow_of
from weightsmith.sources.pretrained import Pretrained
from weightsmith.steps.destination import Written
from weightsmith.steps.results import write_result
from weightsmith.storage.outputs import Output


@dataclass(frozen=True)
class FloatFile:
    conversion: Conversion
    dtype: DType  # of its matrices

    @staticmethod
    def of(pretrained: Pretrained, checkpoint: Checkpoint, name: str, dtype: DType | None) -> "FloatFile":
        """Plan the file. With no `dtype` the matrices keep theirs, or take float32 if they have several."""
        if dtype is not None and dtype not in FLOATS:
            raise UsageError(
                f"For GGUF, --dtype takes one of {', '.join(map(name_of, FLOATS))}, not {name_of(dtype)}. "
                "For fewer bits, use quantize."
            )
        conversion = convert_to_gguf(checkpoint, pretrained.files, pretrained.label, name)
        if dtype is None:
            own = {each.tensor.dtype for each in conversion.tensors.values() if each.is_matrix}
            dtype = own.pop() if len(own) == 1 and own <= FLOATS.keys() else DTYPES["float32"]
        return FloatFile(conversion, dtype)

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

    def write(self, output: Output, threads: int | None) -> Written:
        stored = {name: as_floats(each, self.dtype) for name, each in self.conversion.tensors.items()}
        files = {output.path.name: write_gguf(self.conversion, stored, FLOATS[self.dtype][1])}
        size = sum(tensor.nbytes for tensor in stored.values())
        size = write_result(output, files, size=size, as_folder=False, threads=threads)
        return Written(output.path, list(files), size)
