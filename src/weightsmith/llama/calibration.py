"""Calibrating a GGUF file, with no knowledge of its architecture."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import TYPE_CHECKING

import numpy as np
import xxhash

from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.dtypes import Array
from weightsmith.core.machine import free_memory
from weightsmith.core.progress import announced
from weightsmith.core.tensor import Tensor
from weightsmith.formats.gguf.carried import conversion_of
from weightsmith.formats.gguf.choices import weights_met
from weightsmith.formats.model import Model
from weightsmith.formats.statistics_parts import (
    calibrated_in,
    has_part,
    keep_part,
    note_resumed,
    runnable_identities,
)
from weightsmith.llama.probes import Use, probed_tokens, sensitivities
from weightsmith.llama.process import loaded
from weightsmith.llama.sums import Input, InputSums, layer_statistics, survey
from weightsmith.quant.stacks import StackSums
from weightsmith.quant.statistics import Layout
from weightsmith.shrink.coverage import Calibrated
from weightsmith.storage.locations import Place
from weightsmith.storage.needs import Confirm, Needs
from weightsmith.storage.workspace import Workspace, workspace_for
from weightsmith.text.corpus import Corpus
from weightsmith.text.windows import Mix, default_mix

if TYPE_CHECKING:
    from weightsmith.llama.runtime import Hook, Runtime


_RUN, _WRITE = 3, 3.6  # the operations for each weight that a token meets
_CONTEXT_BYTES = 300e6  # about, for the cache and the logits of the texts that are written together


@contextmanager
def calibrate_gguf(
    model: Model,
    corpus: Corpus,
    output: Place,
    device: str | None,
    threads: int,
    confirm: Confirm,
    copies: int,
) -> Iterator[Calibrated]:
    """Yield the statistics of the matrices. They are kept beside `output`, where `copies` must fit."""
    conversion, label = conversion_of(model), model.label
    # One of four axes is a convolution's kernel, which llama.cpp multiplies only as a view.
    matrices = Checkpoint(
        {n: x.tensor for n, x in conversion.tensors.items() if x.is_matrix and x.tensor.ndim < 4}
    )
    layouts = {name: _layout(each.shape) for name, each in matrices.items()}
    widest = max((each.inputs for name, each in layouts.items() if "token_embd" not in name), default=0)
    with loaded(model, label, device, threads) as llama:
        mix, (inputs, tables) = llama.call(default_mix, corpus, widest), llama.call(survey, layouts)
    identities = runnable_identities(model.checkpoint, label)
    work = {
        "releases": [version(each) for each in ("weightsmith", "llama-cpp-python")],
        "weights": identities,
        "metadata": xxhash.xxh3_64_hexdigest(b"".join(conversion.header.pairs().values())),
        "text": [mix.own_tokens, [each.tolist() for each in mix.read]],
    }
    with workspace_for(output, json.dumps(work)) as workspace:
        plan = _Plan(workspace, mix, layouts, inputs, tables, _room(model.file_bytes))
        met = sum(weights_met(conversion, name) for name in matrices)
        confirm(replace(plan.needs(met, copies), mapped=model.file_bytes))
        note_resumed(workspace)
        powers = {name: _row_power(each) for name, each in matrices.items()}
        with loaded(model, label, device, threads) as llama:
            windows = llama.call(_gather, plan, powers)
        yield calibrated_in(workspace, matrices, label, identities, str(mix.corpus), windows)


def _layout(shape: tuple[int, ...]) -> Layout:
    return Layout(shape, shape[0], stacked=True) if len(shape) == 3 else Layout(shape)


def _row_power(tensor: Tensor) -> Array:
    """Return the mean squared weight of each row, as [matrices, outputs]."""
    width = tensor.shape[-1]
    bands = (each.reshape(-1, width).astype(np.float32) for each in tensor.chunks(width))
    return np.concatenate([np.vecdot(each, each) / width for each in bands]).reshape(-1, tensor.shape[-2])


def _room(model_bytes: int) -> float:
    """Return the memory that sums may take. The model is mapped, and slow if it does not stay there."""
    free = free_memory()
    return min(max((free - model_bytes) / 2, free / 4), free_memory(mapped=model_bytes) / 2)


@dataclass(frozen=True)
class _Plan:
    workspace: Workspace
    mix: Mix
    layouts: Mapping[str, Layout]
    inputs: Sequence[Input]
    tables: Sequence[str]
    room: float

    def texts(self) -> list[Array]:
        """Return those that the model has written, if it has, and those of the file."""
        own = list(self.workspace.load("text")) if self.workspace.has("text.npy") else []
        return [*own, *(window[0] for window in self.mix.read)]

    def uses(self) -> list[Use]:
        return [
            *((x, False) for each in self.inputs for x in each.readers),
            *((x, True) for x in self.tables),
        ]

    def parts(self) -> dict[str, Input]:
        read = {name for each in self.inputs for name in each.readers}
        inputs = [*self.inputs, *(Input([name], 0) for name in self.tables if name not in read)]
        return {f"input-{number}": each for number, each in enumerate(inputs)}

    def sizes_of(self, input: Input) -> tuple[int, int]:
        """Return the bytes of its sums in memory, and on disk."""
        layout = self.layouts[input.readers[0]]
        return StackSums.sizes(layout, max(1, round(input.vectors_per_token * self.mix.tokens)))

    def passes(self) -> Iterator[dict[str, Input]]:
        """Yield the parts that are still due, as many at a time as fit."""
        due = {part: each for part, each in self.parts().items() if not has_part(self.workspace, part)}
        while due:
            sizes = np.cumsum([self.sizes_of(each)[0] for each in due.values()])
            yield {part: due.pop(part) for part in list(due)[: max(1, int((sizes <= self.room).sum()))]}

    def needs(self, met: int, copies: int) -> Needs:
        """`met` is the number of weights that a token meets."""
        held = [[self.sizes_of(each)[0] for each in turn.values()] for turn in self.passes()]
        tokens, own = self.mix.tokens, self.mix.own_tokens * (not self.workspace.has("text.npy"))
        probed = probed_tokens(self.uses()) * (not self.workspace.has("sensitivities.npy"))
        summed = sum(
            each.vectors_per_token * self.layouts[each.readers[0]].inputs ** 2 for each in self.inputs
        )
        return Needs(
            met * (_RUN * (len(held) * tokens - own + probed) + _WRITE * own) + summed * tokens,
            _CONTEXT_BYTES + max((sum(sizes) + max(sizes) for sizes in held), default=0),
            (self.workspace.growth(copies * sum(self.sizes_of(each)[1] for each in self.parts().values())),),
        )


def _gather(runtime: "Runtime", plan: _Plan, row_powers: Mapping[str, Array]) -> list[Array]:
    """Keep each weight's statistics in the workspace, and return the windows that they are from."""
    workspace, uses = plan.workspace, plan.uses()
    for turn in plan.passes():
        sums = {each.readers[0]: InputSums(plan.layouts[each.readers[0]]) for each in turn.values()}
        with runtime.hooked(_summing(sums)):
            _run(runtime, plan)
        if not workspace.has("sensitivities.npy"):
            workspace.save("sensitivities", np.array(sensitivities(runtime, uses, row_powers, plan.texts())))
        found = defaultdict(float, zip(uses, workspace.load("sensitivities").tolist(), strict=True))
        for part, each in turn.items():
            inputs = sums.pop(each.readers[0]).statistics()
            layers = {
                n: layer_statistics(plan.layouts[n], inputs, found[n, False], found[n, True])
                for n in each.readers
            }
            keep_part(workspace, part, {name: layer for name, layer in layers.items() if layer})
    return [text[None] for text in plan.texts()]


def _summing(sums: Mapping[str, InputSums]) -> "Hook":
    return lambda node: sums[node.weight].add if node.weight in sums and not node.is_lookup else None


def _run(runtime: "Runtime", plan: _Plan) -> None:
    """Run the model on all the text. The first time, it writes its own part, so that nothing runs twice."""
    texts = plan.texts()
    if plan.mix.own_tokens and not plan.workspace.has("text.npy"):
        plan.workspace.save("text", runtime.write(plan.mix.own_tokens))
    for text in announced("Calibrating", texts, len(texts)) if texts else ():
        runtime.run(text)
