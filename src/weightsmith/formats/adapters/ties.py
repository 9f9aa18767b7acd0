"""A head that is tied to the embedding. If an adapter changes only one, they must part."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.errors import InputError
from weightsmith.core.roles import role_of
from weightsmith.core.tensor import Role, Tensor
from weightsmith.formats.adapters.modules import TOKENS, TensorChange
from weightsmith.formats.adapters.settings import AdapterConfig
from weightsmith.formats.configs import text_setting

_HEAD = "lm_head.weight"
_DECODERS = ("ForCausalLM", "LMHeadModel")
_WITH_HEADS = (*_DECODERS, "ForConditionalGeneration", "ForMaskedLM", "ForPreTraining")


@dataclass(frozen=True)
class Tie:
    embedding: str
    head: str  # which the base may not store
    can_part: bool  # untying T5 also drops a scale, and the heads of encoders have names of their own

    def is_broken_by(self, changes: Mapping[str, TensorChange], settings: AdapterConfig) -> bool:
        """Return whether the tables come apart. PEFT keeps them tied if resized, given rows, or asked to."""
        broken = not settings.fields.get("ensure_weight_tying") and any(
            changes[name].parts.keys() - {TOKENS} or settings.is_saved_whole(f"{changes[name].module}.")
            for name in (self.embedding, self.head)
            if name in changes
        )
        if broken and not self.can_part:
            raise InputError(
                f"The adapter of {settings.label} treats {self.embedding!r} apart from the head that is tied "
                "to it, and Weightsmith unties only decoders. Merge it with PEFT."
            )
        return broken

    def applied(
        self, changes: Mapping[str, TensorChange], settings: AdapterConfig
    ) -> dict[str, TensorChange]:
        """Return the changes, with a shared one given to both tables, or to the embedding if still tied."""
        own = {name: changes[name] for name in (self.embedding, self.head) if name in changes}
        others = {name: change for name, change in changes.items() if name not in own}
        if not own:
            return others
        if not self.is_broken_by(changes, settings):
            return others | {self.embedding: next(iter(own.values()))}
        shared = [each for each in own.values() if not settings.is_saved_whole(f"{each.module}.")]
        table = next((each.whole for each in shared if each.whole), None)
        for name in (self.embedding, self.head):
            change = own.get(name, TensorChange(name.rpartition(".")[0]))
            others[name] = replace(change, whole=change.whole or table)
        return others


def tie_in(base: Checkpoint, config: Mapping[str, Any]) -> Tie | None:
    architecture = "".join(map(str, config.get("architectures") or ()))
    if text_setting(config, "tie_word_embeddings") is False or not architecture.endswith(_WITH_HEADS):
        return None
    rows = text_setting(config, "vocab_size")
    tables = {name: role_of(name, t) for name, t in base.items() if t.ndim == 2 and t.shape[0] == rows}
    embedding = next((name for name, role in tables.items() if role is Role.EMBEDDING), None)
    head = next((name for name, role in tables.items() if role is not Role.EMBEDDING), _HEAD)
    if embedding is None or (head in base and not _start_alike(base[embedding], base[head])):
        return None  # the config need not say so, as some families are untied by default
    return Tie(embedding, head, architecture.endswith(_DECODERS))


def _start_alike(a: Tensor, b: Tensor) -> bool:
    count = min(a.size, 1 << 16)
    return a.shape == b.shape and np.array_equal(a.read(0, count), b.read(0, count))
