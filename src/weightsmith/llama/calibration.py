"""Calibrating a GGUF file, with no knowledge of its architecture."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from typing import TYPE_CHECKING

import numpy as np
import psutil
import xxhash

from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.dtypes import Array
from weightsmith.core.progress import announced, tell
from weightsmith.core.tensor import Tensor
from weightsmith.core.units import format_bytes, plural
from weightsmith.formats.gguf.carried import conversion_of
from weightsmith.formats.model import Model
from weightsmith.formats.statistics_parts import (
    calibrated_in,
    has_part,
    keep_part,
    note_resumed,
    runnable_identities,
)
from weightsmith.llama.probes import sensitivities
from weightsmith.llama.process import loaded
from weightsmith.llama.sums import InputSums, layer_statistics, survey
from weightsmith.quant.statistics import Layout
from weightsmith.shrink.coverage import Calibrated
from weightsmith.storage.locations import Place
from weightsmith.storage.workspace import Workspace, workspace_for
from weightsmith.text.corpus import Corpus
from weightsmith.text.windows import Mix, default_mix

if TYPE_CHECKING:
    from weightsmith.llama.runtime import Hook, Runtime


@contextmanager
def calibrate_gguf(
    model: Model, corpus: Corpus, output: Place, device: str | None, threads: int
) -> Iterator[Calibrated]:
    """Yield the statistics of the matrices. They are kept beside `output` meanwhile."""
    conversion, label = conversion_of(model), model.label
    # One of four axes is a convolution's kernel, which llama.cpp multiplies only as a view.
    matrices = Checkpoint(
        {n: x.tensor for n, x in conversion.tensors.items() if x.is_matrix and x.tensor.ndim < 4}
    )
    layouts = {name: _layout(each.shape) for name, each in matrices.items()}
    widest = max((each.inputs for name, each in layouts.items() if "token_embd" not in name), default=0)
    with ExitStack() as kept:
        with loaded(model, label, device, threads) as llama:
            mix = llama.call(default_mix, corpus, widest)
            identities = runnable_identities(model.checkpoint, label)
            work = {
                "releases": [version(each) for each in ("weightsmith", "llama-cpp-python")],
                "weights": identities,
                "metadata": xxhash.xxh3_64_hexdigest(b"".join(conversion.header.pairs().values())),
                "text": [mix.own_tokens, [each.tolist() for each in mix.read]],
            }
            workspace = kept.enter_context(workspace_for(output, json.dumps(work)))
            note_resumed(workspace)
            powers = {name: _row_power(each) for name, each in matrices.items()}
            windows = llama.call(_gather, _Plan(workspace, mix, layouts, powers, _room(model.file_bytes)))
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
    free = psutil.virtual_memory().available
    return float(max((free - model_bytes) / 2, free / 4))


@dataclass(frozen=True)
class _Plan:
    workspace: Workspace
    mix: Mix
    layouts: Mapping[str, Layout]
    row_powers: Mapping[str, Array]
    room: float

    def texts(self) -> list[Array]:
        """Return those that the model has written, if it has, and those of the file."""
        own = list(self.workspace.load("text")) if self.workspace.has("text.npy") else []
        return [*own, *(window[0] for window in self.mix.read)]

    def bytes_of(self, names: Sequence[str]) -> int:
        """Return the size of the Hessians that these weights share."""
        return 4 * self.layouts[names[0]].groups * self.layouts[names[0]].inputs ** 2


def _gather(runtime: "Runtime", plan: _Plan) -> list[Array]:
    """Keep each weight's statistics in the workspace, and return the windows that they are from."""
    workspace, (sets, tables) = plan.workspace, survey(runtime, plan.layouts)
    products = [name for names in sets for name in names]
    sets += [[name] for name in tables if name not in products]
    total = sum(map(plan.bytes_of, sets))
    workspace.require_room(total / 2)  # as parts, and then joined
    tell(
        f"Calibrating {plural(len(plan.layouts), 'tensor')} in llama.cpp takes about "
        f"{format_bytes(min(total, plan.room))} of memory beside the model, and "
        f"{format_bytes(total / 2)} of disk."
    )
    uses = [*((name, False) for name in products), *((name, True) for name in tables)]
    due = {f"input-{number}": names for number, names in enumerate(sets)}
    due = {part: names for part, names in due.items() if not has_part(workspace, part)}
    while due:
        sizes = np.cumsum([plan.bytes_of(names) for names in due.values()])
        turn = {part: due.pop(part) for part in list(due)[: max(1, int((sizes <= plan.room).sum()))]}
        sums = {names[0]: InputSums(plan.layouts[names[0]]) for names in turn.values()}
        with runtime.hooked(_summing(sums)):
            _run(runtime, plan)
        if not workspace.has("sensitivities.npy"):
            workspace.save(
                "sensitivities", np.array(sensitivities(runtime, uses, plan.row_powers, plan.texts()))
            )
        found = defaultdict(float, zip(uses, workspace.load("sensitivities").tolist(), strict=True))
        for part, names in turn.items():
            inputs = sums.pop(names[0]).statistics()
            layers = {
                n: layer_statistics(plan.layouts[n], inputs, found[n, False], found[n, True]) for n in names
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
