"""Running a model in onnxruntime."""

import re
import shutil
import tempfile
import time
import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from weightsmith.core.dtypes import Array, DType
from weightsmith.core.errors import InputError
from weightsmith.core.parallel import thread_count
from weightsmith.formats.model import Model
from weightsmith.onnx.graph.files import load_graph, write_graph
from weightsmith.onnx.graph.loader import RUNTIME_ERRORS, cause_of, start_runtime
from weightsmith.onnx.graph.nodes import exposing
from weightsmith.onnx.runtime.cache import Cache, Decoding, Feeds
from weightsmith.onnx.runtime.faithful import (
    draws_at_random,
    has_float16,
    with_fixed_draws,
    with_true_float16,
)
from weightsmith.sources.generators import IDS, LOGITS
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
    """A loaded model, whose outputs are `faithful`: random draws are fixed, and float16 is truly rounded.

    `label` names it in messages, and is by default that of its file. Unless `fused`, integer kernels are not
    used for the outputs, which then are those of any device that follows the standard.
    """

    def __init__(
        self,
        model: Model | onnx.ModelProto,
        *,
        threads: int | None = None,
        label: str | None = None,
        origin: "Session | None" = None,
        fused: bool = True,
    ) -> None:
        self.threads, self._origin = thread_count(threads), origin
        self.file: Model | None = model if isinstance(model, Model) else origin.file if origin else None
        self.label = label or (self.file.label if self.file else "The model")
        if isinstance(model, Model):
            model.require_graph("--inputs")
        graph = load_graph(model, weights=False) if isinstance(model, Model) else model
        self.is_random, is_half = draws_at_random(graph), has_float16(graph)
        del graph
        self._runtime = self._stock = self._start(self._on_disk(model))
        if self.is_random or is_half or not fused:
            graph = load_graph(model) if isinstance(model, Model) else model
            graph = with_fixed_draws(graph) if self.is_random else graph
            self._runtime = self._start(self._on_disk(with_true_float16(graph) if is_half else graph), fused)
        self._is_warm = False
        self.inputs = [self._describe(each) for each in self._runtime.get_inputs()]
        self.output_names: list[str] = [each.name for each in self._runtime.get_outputs()]
        whole = origin or self  # a variant may have more inputs and outputs
        names = {each.name for each in whole.inputs}
        self.cache = Cache.of({i.name: i.shape for i in self.inputs if i.name in names}, whole.output_names)

    def starts_empty(self, given: Collection[str]) -> bool:
        """Say whether it is a decoder, and samples with the `given` arrays leave its cache to us."""
        return self.cache is not None and not self.cache.is_in(given)

    def inputs_from(self, given: Collection[str]) -> list[ModelInput]:
        """Return the inputs that samples with the `given` arrays must feed."""
        made = self.cache.first_inputs - set(given) if self.cache and self.starts_empty(given) else ()
        return [each for each in self.inputs if each.name not in made]

    def outputs_from(self, given: Collection[str]) -> list[str]:
        """Return the outputs to evaluate on such samples."""
        return [LOGITS] if self.starts_empty(given) else self.output_names

    def decoding(self, prompt: Feeds) -> Decoding:
        return Decoding(self.run, self._require_cache(), prompt)

    def variant(
        self, graph: onnx.ModelProto, exposed: Iterable[str] = (), *, fused: bool = True
    ) -> "Session":
        """Return a graph that we made from this one, in which the `exposed` values are outputs too."""
        with exposing(graph, exposed):
            return Session(
                graph,
                threads=self.threads,
                label=self.label,
                origin=self._origin or self,
                fused=fused,
            )

    def run(self, feeds: Mapping[str, Array], names: Sequence[str] = ()) -> dict[str, Any]:
        """Return all the outputs by name, or just `names`. Each input is cast to the model's type."""
        return self._run(self._runtime, feeds, names)

    def timed(self, feeds: Mapping[str, Array]) -> tuple[dict[str, Any], float]:
        """Return the outputs, and the seconds that the model takes as it is."""
        if not self._is_warm:  # the first run allocates
            self._run(self._stock, feeds)
        self._is_warm, start = True, time.perf_counter()
        outputs = self._run(self._stock, feeds)
        seconds = time.perf_counter() - start
        return outputs if self._stock is self._runtime else self.run(feeds), seconds

    def timed_by_token(self, feeds: Feeds) -> tuple[dict[str, Any], float]:
        """Do as `timed` for a decoder that starts empty. The seconds are those of one step."""
        logits, seconds = Decoding(partial(self._run, self._stock), self._require_cache(), feeds).timed(
            feeds[IDS]
        )
        return {LOGITS: logits} if self._stock is self._runtime else self.run(feeds, [LOGITS]), seconds

    def element_types(self) -> dict[str, int]:
        """Return the element types of the outputs that are tensors."""
        return {each.name: kind for each in self._runtime.get_outputs() if (kind := _element_type(each))}

    def _run(self, runtime: Any, feeds: Mapping[str, Array], names: Sequence[str] = ()) -> dict[str, Any]:
        feeds = self.cache.first_step(feeds) if self.cache and self.starts_empty(feeds) else feeds
        cast = {each.name: feeds[each.name].astype(each.dtype, copy=False) for each in self.inputs}
        names = list(names or self.output_names)
        try:
            return dict(zip(names, runtime.run(names, cast), strict=True))
        except RUNTIME_ERRORS as error:
            if self._origin:
                self._origin.run(feeds)  # which raises if the inputs are to blame
                raise self._our_fault("runs", error) from None
            given = ", ".join(f"{name!r} {list(array.shape)}" for name, array in cast.items())
            raise InputError(
                f"{self.label} failed on {given}: {cause_of(error)} Check the inputs' shapes and values."
            ) from None

    def _require_cache(self) -> Cache:
        if self.cache is None:
            raise InputError(
                f"{self.label} is no decoder with a cache. Make one with `weightsmith export --cache`."
            )
        return self.cache

    def _start(self, path: Path, fused: bool = True) -> Any:
        try:
            return start_runtime(path, self.threads, fused=fused)
        except RUNTIME_ERRORS as error:
            if self._origin:
                raise self._our_fault("loads", error) from None
            raise InputError(f"{self.label} does not load in onnxruntime: {cause_of(error)}") from None

    def _our_fault(self, verb: str, error: Exception) -> InputError:
        # The runtime's message would name values that the user has never seen.
        operators = [
            word for word in re.findall(r"\b[A-Z]\w+(?= node|\))", str(error)) if onnx.defs.has(word)
        ]
        where = f" at a {operators[-1]} node" if operators else ""
        return InputError(
            f"{self.label} {verb}, but onnxruntime fails{where} once it is changed, so nothing was written. "
            "--exclude can leave the layers near that as they are."
        )

    def _on_disk(self, model: Model | onnx.ModelProto) -> Path:
        """Return the path of the model's graph: where it lies, or else a temporary copy."""
        if isinstance(model, Model) and (local := model.tree.local_path(model.path)):
            return local
        try:
            scratch = Path(tempfile.mkdtemp(prefix="weightsmith-"))
            # The runtime maps external data, so the files last as long as it does.
            weakref.finalize(self, shutil.rmtree, scratch, ignore_errors=True)
            if not isinstance(model, Model):
                return write_graph(model, scratch / "model.onnx")[-1]
            Output(scratch).write_folder({path: model.tree.blob(path).chunks() for path in model.storages})
        except OSError as error:
            raise InputError(
                f"{self.label} cannot be copied to a temporary folder to run: {error.strerror}. "
                "Point TMPDIR at a place with room."
            ) from None
        return scratch / model.path

    def _describe(self, argument: Any) -> ModelInput:
        if (element := _element_type(argument)) in (0, onnx.TensorProto.STRING):
            raise InputError(
                f"{self.label} takes {argument.name!r} as {argument.type}, and only arrays of numbers can be "
                "given as inputs."
            )
        dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(element))
        # The runtime gives a scalar and an undeclared shape alike, as no axes.
        shape = tuple("?" if axis is None else axis for axis in argument.shape)
        return ModelInput(argument.name, dtype, shape or None)


def _element_type(argument: Any) -> int:
    """Return the type's number, or zero if it is no tensor."""
    name = argument.type.removeprefix("tensor(").removesuffix(")").upper()
    return int(dict(onnx.TensorProto.DataType.items()).get(name, 0))
