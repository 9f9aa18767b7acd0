"""What a lossy archive rounds, what it keeps exact, and which of those count towards its size."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from weightsmith.archive.writer import Packed
from weightsmith.codecs.grid import GRID_TYPES
from weightsmith.core.dtypes import is_float
from weightsmith.core.patterns import Filter, select
from weightsmith.core.tensor import Role, Tensor
from weightsmith.evaluation.usability import hurt_by_rounding
from weightsmith.formats.model import Model
from weightsmith.jobs.pack.packer import Attempt
from weightsmith.jobs.pack.parts import Key
from weightsmith.jobs.pack.report import LossyPacking
from weightsmith.sources.source import Source
from weightsmith.steps.losses import tensor_losses, total_loss
from weightsmith.steps.selection.select import SHRINK, Change, select_tensors


@dataclass(frozen=True)
class Weights:
    """The tensors of the models that a job rounds. Files of any other model count as companions."""

    models: dict[str, Model]  # by path
    chosen: dict[Key, Tensor]  # laid out as they are stored
    left: dict[Key, str]
    optimizer: set[Key]  # of those that are left
    overruled: dict[Key, Role]  # likewise

    @property
    def exact(self) -> dict[Key, Tensor]:
        """The tensors that are left, and count."""
        return {key: self.tensor(key) for key in self.left if key not in self.optimizer}

    @property
    def values(self) -> int:
        return sum(t.size for t in (*self.chosen.values(), *self.exact.values()) if is_float(t.dtype))

    @property
    def rounded_models(self) -> list[Model]:
        """The models that have a tensor to round, or all if none has."""
        paths = {key.model for key in self.chosen}
        return [model for path, model in self.models.items() if path in paths or not paths]

    def without(self, paths: Collection[str]) -> "Weights":
        """Drop the models at these paths, which have nothing to round, and are not packed."""
        return replace(
            self,
            models={path: model for path, model in self.models.items() if path not in paths},
            left={key: reason for key, reason in self.left.items() if key.model not in paths},
            overruled={key: role for key, role in self.overruled.items() if key.model not in paths},
        )

    def tensor(self, key: Key) -> Tensor:
        return self.models[key.model].checkpoint[key.name]

    def label(self, key: Key) -> str:
        return key.name if len(self.models) == 1 else f"{key.model}:{key.name}"

    def bytes_apart(self, packed: Packed) -> tuple[int, int]:
        """Return the archive's bytes of optimiser state, and of companion files."""
        owners = {path: model.path for model in self.models.values() for path in model.storages}
        optimizer = companions = 0
        for (path, name), size in packed.stored.items():
            if path not in owners:
                companions += size
            elif name and Key(owners[path], name) in self.optimizer:
                optimizer += size
        return optimizer, companions

    def model_bytes(self, packed: Packed) -> int:
        return packed.size - sum(self.bytes_apart(packed))

    def report(self, attempt: Attempt, moments: Collection[Key], hurt: dict[str, str]) -> LossyPacking:
        """Describe the rounding, apart from the optimiser's `moments`. `hurt` is what statistics showed."""
        optimizer, companions = self.bytes_apart(attempt.packed)
        size = self.model_bytes(attempt.packed)
        errors = {self.label(key): error for key, error in attempt.errors.items()}
        return LossyPacking(
            values=self.values,
            bits_per_value=8 * size / (self.values or 1),
            model_bytes=size,
            optimizer_bytes=optimizer,
            companion_bytes=companions,
            error=total_loss(errors),
            tensors=tensor_losses({self.label(key): self.tensor(key) for key in attempt.errors}, errors),
            left={self.label(key): reason for key, reason in self.left.items() if key not in moments},
            hurt=hurt | self._hurt(attempt),
        )

    def _hurt(self, attempt: Attempt) -> dict[str, str]:
        plain = {self.label(key): each for key, each in attempt.errors.items() if key not in attempt.steered}
        return hurt_by_rounding(plain)


def find_weights(source: Source, member: str | None, names: Filter, change: Change) -> Weights:
    """Choose the weights of each checkpoint, or of `member` alone. A pattern must match in at least one."""
    models = source.usable_models() if member is None else [source.whole_model(member)]
    select(names.patterns, [name for model in models for name in model.checkpoint])
    weights = Weights({}, {}, {}, set(), {})
    for model in models:
        checkpoint = model.checkpoint
        if not any(is_float(tensor.dtype) for tensor in checkpoint.values()):
            continue  # such as a random number generator's state
        off_grid = (name for name, tensor in checkpoint.items() if tensor.dtype not in GRID_TYPES)
        unfit = dict.fromkeys(off_grid if change is SHRINK else (), Role.QUANTIZED.value)
        selection = select_tensors(model, names, change, unfit=unfit, strict=False)
        weights.models[model.path] = model
        weights.chosen.update(
            {Key(model.path, n): model.as_stored(n, checkpoint[n]) for n in selection.chosen}
        )
        weights.left.update({Key(model.path, name): reason for name, reason in selection.left.items()})
        weights.optimizer.update(Key(model.path, name) for name in selection.optimizer)
        weights.overruled.update({Key(model.path, n): role for n, role in selection.overruled.items()})
    return weights
