"""Calibrating a GGUF file, with no knowledge of its architecture."""

import json
import math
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
from weightsmith.llama import probes
from weightsmith.llama.process import loaded
from weightsmith.llama.sums import InputSums, layer_statistics, survey
from weightsmith.quant.statistics import Layout
from weightsmith.shrink.coverage import Calibrated
from weightsmith.storage.locations import Place
from weightsmith.storage.workspace import Workspace, workspace_for
from weightsmith.text.corpus import Corpus
from weightsmith.text.sampler import as_windows
from weightsmith.text.windows import Mix, calibration_mix, tokens_for

if TYPE_CHECKING:
    from weightsmith.llama.runtime import Hook, Runtime

_PROBE_SEED = 2
_PROBE_TEXTS = 8


@contextmanager
def calibrate_gguf(
    model: Model, corpus: Corpus, output: Place, device: str | None, threads: int
) -> Iterator[Calibrated]:
    """Yield the statistics of the matrices. They are kept beside `output` meanwhile."""
    conversion, label = conversion_of(model), model.label
    matrices = Checkpoint({name: each.tensor for name, each in conversion.tensors.items() if each.is_matrix})
    layouts = {name: _layout(each.shape) for name, each in matrices.items()}
    widest = max((each.inputs for name, each in layouts.items() if "token_embd" not in name), default=0)
    with ExitStack() as kept:
        with loaded(model, label, device, threads) as llama:
            mix = llama.call(_mix, corpus, corpus.tokens or tokens_for(widest))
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
    groups = math.prod(shape[:-2])
    return (
        Layout(shape, groups, stacked=True) if len(shape) == 3 else Layout((math.prod(shape[:-1]), shape[-1]))
    )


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

    def bytes_of(self, names: Sequence[str]) -> int:
        """Return the size of the Hessians that these weights share."""
        return 4 * self.layouts[names[0]].groups * self.layouts[names[0]].inputs ** 2


def _mix(runtime: "Runtime", corpus: Corpus, tokens: int) -> Mix:
    return calibration_mix(corpus, runtime, tokens)


def _gather(runtime: "Runtime", plan: _Plan) -> list[Array]:
    """Keep each weight's statistics in the workspace, and return the windows that they are from."""
    workspace, text = plan.workspace, _probe_text(runtime, plan.mix)
    sets, tables = survey(runtime, text, {name: each.groups for name, each in plan.layouts.items()})
    products = [name for names in sets for name in names]
    sets += [[name] for name in tables if name not in products]
    total = sum(map(plan.bytes_of, sets))
    workspace.require_room(total / 2)  # as parts, and then joined
    tell(
        f"Calibrating {plural(len(plan.layouts), 'tensor')} in llama.cpp takes about "
        f"{format_bytes(min(total, plan.room))} of memory beside the model, and "
        f"{format_bytes(total / 2)} of disk."
    )
    if not workspace.has("sensitivities"):
        prober = probes.Prober(runtime, text)
        uses = [*((name, plan.row_powers[name]) for name in products), *((name, None) for name in tables)]
        found = [prober.sensitivity(*use) for use in announced("Probing", uses, len(uses))]
        workspace.write("sensitivities", [json.dumps(found).encode()])
    found = json.loads(workspace.read("sensitivities"))
    as_product = dict(zip(products, found, strict=False))
    as_table = dict(zip(tables, found[len(products) :], strict=True))

    due = {f"input-{number}": names for number, names in enumerate(sets)}
    due = {part: names for part, names in due.items() if not has_part(workspace, part)}
    while due:
        sizes = np.cumsum([plan.bytes_of(names) for names in due.values()])
        turn = {part: due.pop(part) for part in list(due)[: max(1, int((sizes <= plan.room).sum()))]}
        sums = {names[0]: InputSums(plan.layouts[names[0]]) for names in turn.values()}
        with runtime.hooked(_summing(sums)):
            _run(runtime, plan)
        for part, names in turn.items():
            inputs = sums.pop(names[0]).statistics()
            layers = {
                n: layer_statistics(plan.layouts[n], inputs, as_product.get(n), as_table.get(n))
                for n in names
            }
            keep_part(workspace, part, {name: layer for name, layer in layers.items() if layer})
    return plan.mix.read + (as_windows(workspace.load("text")) if workspace.has("text.npy") else [])


def _probe_text(runtime: "Runtime", mix: Mix) -> Array:
    """Return the most varied of a few short texts, since a model may repeat itself."""
    if mix.own_tokens:
        texts = list(runtime.write(_PROBE_TEXTS * probes.TOKENS, _PROBE_SEED, probes.TOKENS))
    else:
        texts = [each[0, : probes.TOKENS] for each in mix.read]
    return max(texts, key=lambda text: len(np.unique(text)))


def _summing(sums: Mapping[str, InputSums]) -> "Hook":
    return lambda node: sums[node.weight].add if node.weight in sums and not node.is_lookup else None


def _run(runtime: "Runtime", plan: _Plan) -> None:
    """Run the model on all the text. The first time, it writes its own part, so that nothing runs twice."""
    texts = [window[0] for window in plan.mix.read]
    if plan.workspace.has("text.npy"):
        texts += list(plan.workspace.load("text"))
    elif plan.mix.own_tokens:
        plan.workspace.save("text", runtime.write(plan.mix.own_tokens))
    for text in announced("Calibrating", texts, len(texts)) if texts else ():
        runtime.run(text)
