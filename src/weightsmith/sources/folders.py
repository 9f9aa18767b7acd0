"""Telling the folder of one model or training checkpoint from a folder of many, by names alone."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from weightsmith.core.shard_names import is_index_name
from weightsmith.formats.part_names import rank_named
from weightsmith.formats.table import DISTRIBUTED
from weightsmith.storage.tree import folders_above

# As transformers, accelerate, DeepSpeed, verl and hand-written loops name it.
_TRAINING_STATE = re.compile(
    r"(optim(izer)?|(lr_)?scheduler|scaler|rng_state|random_states|training_args|trainer_state)([_-]\d+)*\.\w+"
    r"|.*_optim_states\.pt|(optim|extra_state)_world_size_\d+_rank_\d+\.pt"
)
_CONFIGS = ("config.json", "adapter_config.json", "params.json")
_CONFIGURED_WEIGHTS = (
    "model.",
    "pytorch_model.",
    "adapter_model.",
    "diffusion_pytorch_model.",
    "consolidated.",
)
_STEP = re.compile(r"(checkpoint|ckpt|step|epoch|iter)s?[-_=]?\d.*")
RECORDS = ".weightsmith"  # the folder of a batch's receipts, and of a base's records of its dependants
_PIPELINE = "model_index.json"  # diffusers: each part of the model has a folder below this file


@dataclass(frozen=True)
class ModelFolder:
    path: str  # empty for the top of the tree
    models: list[str]  # at any depth, by their paths in the tree
    apart: tuple[str, ...] = ()  # for the top of a run, the folders of its checkpoints, from its own

    @cached_property
    def weights(self) -> list[str]:
        """The checkpoints other than training state. Those below a run's final model count as such state."""
        weights = [path for path in self.models if not is_training_state(path)]
        steps = {posixpath.dirname(path) for path in self.models if is_training_state(path)} - {self.path}
        final = [path for path in weights if steps.isdisjoint(folders_above(path))]
        return final if len(final) == 1 and posixpath.dirname(final[0]) == self.path else weights

    def parts(self) -> list["ModelFolder"]:
        """Split a training run into its top and its checkpoints. Any other folder stays whole."""
        depth, models = len(folders_above(posixpath.join(self.path, ""))), defaultdict(list)
        for model in self.models:
            models[next(filter(is_step, folders_above(model)[depth:]), self.path)].append(model)
        top = models.pop(self.path, [])
        apart = tuple(posixpath.relpath(step, self.path or ".") for step in models)
        return [ModelFolder(self.path, top, apart), *map(ModelFolder, models, models.values())]

    def leaves(self, path: str) -> bool:
        """Say whether a file below it belongs to one of the checkpoints that are apart."""
        return path.startswith(tuple(posixpath.join(self.path, step, "") for step in self.apart))


def is_litter(path: str) -> bool:
    """Say whether it is a record or unfinished file of ours, Git's copy of weights, or a macOS fork."""
    hidden = (part for part in path.split("/") if part.startswith("."))
    return any(
        part in (RECORDS, ".git") or part.startswith("._") or part.endswith(".partial") for part in hidden
    )


def is_training_state(path: str) -> bool:
    """Say whether it is named as an optimiser's or the like. A distributed one goes by its folder."""
    folder, name = posixpath.split(path)
    if name.endswith(DISTRIBUTED.suffix):
        name = posixpath.basename(folder) + DISTRIBUTED.suffix
    return _TRAINING_STATE.fullmatch(name) is not None


def model_folders(paths: Iterable[str], models: Iterable[str]) -> list[ModelFolder]:
    """Return each folder whose files belong together, outer ones first. `models` are among `paths`."""
    names: defaultdict[str, list[str]] = defaultdict(list)
    for path in paths:
        folder, name = posixpath.split(path)
        names[folder].append(name)
    below: defaultdict[str, list[str]] = defaultdict(list)
    for model in models:
        for folder in folders_above(model):
            below[folder].append(model)
    folders = (ModelFolder(path, below[path]) for path in sorted(below))
    return [folder for folder in folders if _is_one_model(folder, names[folder.path])]


def is_step(folder: str) -> bool:
    """Say whether a file or folder is named as one checkpoint of a run."""
    return _STEP.fullmatch(posixpath.basename(folder).lower()) is not None


def _is_one_model(folder: ModelFolder, names: list[str]) -> bool:
    if _PIPELINE in names:
        return True
    own = [posixpath.basename(path) for path in folder.models if posixpath.dirname(path) == folder.path]
    if not own:
        return False
    is_alone = len(folder.models) == 1
    has_config = any(name in _CONFIGS for name in names)
    return (
        any(map(is_training_state, names))
        or (has_config and (is_alone or any(name.startswith(_CONFIGURED_WEIGHTS) for name in own)))
        or (is_alone and (is_index_name(own[0]) or _has_ranks(own[0], names)))
    )


def _has_ranks(model: str, names: list[str]) -> bool:
    return model.endswith(DISTRIBUTED.suffix) or (rank_named(model) == 0 and 1 in map(rank_named, names))
