"""What a lossy archive rounds, what it keeps exact, and which of those count towards its size."""

from collections.abc import Callable
from dataclasses import dataclass

from weightsmith.archive.writer import Packed
from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.dtypes import is_float
from weightsmith.core.patterns import Patterns, as_patterns, matches, select
from weightsmith.core.strided import transpose
from weightsmith.core.tensor import Role, Tensor
from weightsmith.formats.model import Model
from weightsmith.jobs.losses import tensor_losses, total_loss
from weightsmith.jobs.pack.packer import Attempt
from weightsmith.jobs.pack.parts import Key
from weightsmith.jobs.pack.report import LossyPacking
from weightsmith.shrink.roles import role_of
from weightsmith.shrink.selection import Selection
from weightsmith.sources.source import Source

Chooser = Callable[[Model, Patterns | None, Patterns | None, Patterns | None], Selection]


@dataclass(frozen=True)
class Weights:
    """The tensors of the models that a job rounds. Files of any other model count as companions."""

    models: dict[str, Model]  # by path
    chosen: dict[Key, Tensor]  # laid out as they are stored
    left: dict[Key, str]
    optimizer: set[Key]  # of those that are left

    @property
    def exact(self) -> dict[Key, Tensor]:
        """The tensors that are left, and count."""
        return {key: self.tensor(key) for key in self.left if key not in self.optimizer}

    @property
    def values(self) -> int:
        return sum(t.size for t in (*self.chosen.values(), *self.exact.values()) if is_float(t.dtype))

    def tensor(self, key: Key) -> Tensor:
        return self.models[key.model].checkpoint[key.name]

    def label(self, key: Key) -> str:
        return key.name if len(self.models) == 1 else f"{key.model}:{key.name}"

    def bytes_apart(self, packed: Packed) -> tuple[int, int]:
        """The archive's bytes of optimiser state, and of companion files."""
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

    def report(self, attempt: Attempt) -> LossyPacking:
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
            left={self.label(key): reason for key, reason in self.left.items()},
        )


def find_weights(
    source: Source,
    choose: Chooser,
    member: str | None,
    include: Patterns | None,
    exclude: Patterns | None,
    also: Patterns | None,
) -> Weights:
    """Apply `choose` to each checkpoint, or to `member` alone. A pattern must match in at least one."""
    models = source.own_models if member is None else [source.whole_model(member)]
    patterns = [as_patterns(given) for given in (include, exclude, also)]
    select([pattern for given in patterns for pattern in given], [n for m in models for n in m.checkpoint])
    weights = Weights({}, {}, {}, set())
    for model in models:
        included, excluded, added = (_matching(given, model.checkpoint) for given in patterns)
        if patterns[0] and not included:  # all that is included lies in other checkpoints
            selection = choose(model, added, excluded, added) if added else None
        else:
            selection = choose(model, included, excluded, added)
        selection = selection or Selection([], dict.fromkeys(model.checkpoint.distinct(), "not included"))
        state = {name for name in selection.left if role_of(name, model.checkpoint[name]) is Role.OPTIMIZER}
        if not any(is_float(tensor.dtype) for tensor in model.checkpoint.values()):
            continue  # such as a random number generator's state
        weights.models[model.path] = model
        for name in selection.chosen:
            tensor = model.checkpoint[name]
            weights.chosen[Key(model.path, name)] = transpose(
                tensor, model.stored_axes.get(name, range(tensor.ndim))
            )
        weights.left.update({Key(model.path, name): reason for name, reason in selection.left.items()})
        weights.optimizer.update(Key(model.path, name) for name in state)
    return weights


def _matching(patterns: list[str], checkpoint: Checkpoint) -> list[str]:
    return [pattern for pattern in patterns if any(matches(pattern, name) for name in checkpoint)]
