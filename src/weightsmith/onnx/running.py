"""Running a model in onnxruntime."""

import shutil
import tempfile
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from weightsmith.core.dtypes import Array, DType
from weightsmith.core.errors import InputError
from weightsmith.core.parallel import thread_count
from weightsmith.formats.model import Model
from weightsmith.onnx.files import require_onnx, write_graph
from weightsmith.onnx.runtime import RUNTIME_ERRORS, cause_of, start_runtime
from weightsmith.storage.outputs import Output


@dataclass(frozen=True)
class ModelInput:
    """What a model takes. An axis is its length, or its name if that is free. A shape may be undeclared."""

    name: str
    dtype: DType
    shape: tuple[int | str, ...] | None

    def __str__(self) -> str:
        shape = "of any shape" if self.shape is None else f"[{', '.join(map(str, self.shape))}]"
        return f"{self.name!r} as {self.dtype} {shape}"


class Session:
    """A loaded model. `label` names it in messages, and is by default that of its file."""

    def __init__(
        self, model: Model | onnx.ModelProto, *, threads: int | None = None, label: str | None = None
    ) -> None:
        threads = thread_count(threads)
        self.label = label or (model.label if isinstance(model, Model) else "The model")
        try:
            self._runtime = start_runtime(self._on_disk(model), threads)
        except RUNTIME_ERRORS as error:
            raise InputError(f"{self.label} does not load in onnxruntime: {cause_of(error)}") from None
        except OSError as error:
            raise InputError(
                f"{self.label} cannot be copied to a temporary folder to run: {error.strerror}. "
                "Point TMPDIR at a place with room."
            ) from None
        self.inputs = [self._describe(each) for each in self._runtime.get_inputs()]
        self.output_names: list[str] = [each.name for each in self._runtime.get_outputs()]

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Any]:
        """The outputs by name. Each input is cast to the type that the model takes."""
        cast = {each.name: feeds[each.name].astype(each.dtype, copy=False) for each in self.inputs}
        try:
            return dict(zip(self.output_names, self._runtime.run(None, cast), strict=True))
        except RUNTIME_ERRORS as error:
            given = ", ".join(f"{name!r} {list(array.shape)}" for name, array in cast.items())
            raise InputError(
                f"{self.label} failed on {given}: {cause_of(error)} Check the inputs' shapes and values."
            ) from None

    def _on_disk(self, model: Model | onnx.ModelProto) -> Path:
        """The path of the model's graph: where it lies, or else a temporary copy."""
        if isinstance(model, Model):
            require_onnx(model)
            if local := model.tree.local_path(model.path):
                return local
        scratch = Path(tempfile.mkdtemp(prefix="weightsmith-"))
        # The runtime maps external data, so the files last as long as it does.
        weakref.finalize(self, shutil.rmtree, scratch, ignore_errors=True)
        if not isinstance(model, Model):
            return write_graph(model, scratch / "model.onnx")[-1]
        Output(scratch).write_folder({path: model.tree.blob(path).chunks() for path in model.storages})
        return scratch / model.path

    def _describe(self, argument: Any) -> ModelInput:
        element = argument.type.removeprefix("tensor(").removesuffix(")").upper()
        if element not in onnx.TensorProto.DataType.keys() or element == "STRING":  # noqa: SIM118
            raise InputError(
                f"{self.label} takes {argument.name!r} as {argument.type}, and only arrays of numbers can be "
                "given as inputs."
            )
        dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.DataType.Value(element)))
        # The runtime gives a scalar and an undeclared shape alike, as no axes.
        shape = tuple("?" if axis is None else axis for axis in argument.shape)
        return ModelInput(argument.name, dtype, shape or None)
