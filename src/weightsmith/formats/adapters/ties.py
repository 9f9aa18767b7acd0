"""Tables that are tied to the embedding. If an adapter changes them differently, they must part."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.errors import InputError
from weightsmith.core.notes import note
from weightsmith.core.roles import role_of
from weightsmith.core.strided import transpose
from weightsmith.core.tensor import Role, same_values
from weightsmith.core.wrappers import INNER_WRAPPERS, OUTER_WRAPPERS
from weightsmith.formats.adapters.heads import is_language_head
from weightsmith.formats.adapters.modules import TOKENS, TensorChange
from weightsmith.formats.adapters.settings import AdapterConfig
from weightsmith.formats.configs import text_setting

_ABOVE_HEAD = re.compile(rf"^(({'|'.join([*INNER_WRAPPERS, *OUTER_WRAPPERS, 'language_model'])})\.)*")
_HEADS = {"biogpt": "output_projection", "trocr": "output_projection", "whisper": "proj_out"}
_DECODERS = ("ForCausalLM", "LMHeadModel", "CAUSAL_LM")
_WITH_HEADS = (*_DECODERS, "ForConditionalGeneration", "ForMaskedLM", "ForPreTraining", "SEQ_2_SEQ_LM")
_MIRRORED = {"lora_embedding_A": "lora_B", "lora_embedding_B": "lora_A"}  # each the other's transpose


@dataclass(frozen=True)
class Tie:
    embedding: str
    head: str | None  # which the base may not store
    copies: tuple[str, ...]  # likewise: those of an encoder and its decoder
    can_part: bool  # untying T5 also drops a scale, and the heads of encoders have tied biases too

    @property
    def others(self) -> list[str]:
        return [*self.copies, *filter(None, [self.head])]

    def settled(
        self, base: Checkpoint, changes: Mapping[str, TensorChange], settings: AdapterConfig
    ) -> tuple[Checkpoint, dict[str, TensorChange], bool]:
        """Return the base and the changes for one table if all its uses change alike, and whether they do.

        If not, the head gets a table of its own.
        """
        if changes.keys().isdisjoint([self.embedding, *self.others]):
            return base, dict(changes), True
        uses, tensors = self._uses(changes, settings), dict(base)
        aliases = {alias: first for alias, first in base.aliases.items() if first not in uses}
        if all(_are_alike(uses[self.embedding], uses[name], settings) for name in self.others):
            aliases |= {name: self.embedding for name in self.others if name in base}
            kept = {name: each for name, each in {**changes, **uses}.items() if name not in self.others}
            return Checkpoint(tensors, base.metadata, aliases), kept, True
        if not self.can_part or not self.head:
            raise InputError(
                f"The adapter of {settings.label} treats {self.embedding!r} apart from a table that is tied "
                "to it, and Weightsmith unties only the heads of decoders. Merge it with PEFT."
            )
        note(f"The adapter treats the embedding and the head apart, so {self.head!r} is no longer tied.")
        tensors[self.head] = tensors[self.embedding]
        return Checkpoint(tensors, base.metadata, aliases), {**changes, **uses}, False

    def _uses(self, changes: Mapping[str, TensorChange], settings: AdapterConfig) -> dict[str, TensorChange]:
        """Return all that PEFT does to the table in each of its uses.

        A saved table is that of all, unless it is the copy of one module. So are the embedding's trained
        rows, where the head is tied and has none of its own.
        """
        names = self.embedding, *self.others
        own = {name: changes.get(name, TensorChange(name.rpartition(".")[0])) for name in names}
        shared = (each.whole for each in own.values() if not settings.is_saved_whole(f"{each.module}."))
        table, embedding = next(filter(None, shared), None), own[self.embedding]
        for name, each in own.items():
            own[name] = each = replace(each, whole=each.whole or table)
            if self.head and TOKENS in embedding.parts.keys() - each.parts.keys():
                own[name] = replace(
                    each, parts=each.parts | {TOKENS: embedding.parts[TOKENS]}, rows=embedding.rows
                )
        return own


def _are_alike(embedding: TensorChange, head: TensorChange, settings: AdapterConfig) -> bool:
    """Return whether two changes give the same table."""
    mirrored = {_MIRRORED.get(part, part) for part in embedding.parts}
    if embedding.rows != head.rows or mirrored != head.parts.keys():
        return False
    pairs = [(embedding.whole, head.whole)]
    for part, tensor in embedding.parts.items():
        if part in _MIRRORED and settings.scale_of(embedding.module) == settings.scale_of(head.module):
            pairs.append((transpose(tensor, (1, 0)), head.parts[_MIRRORED[part]]))
        elif part == TOKENS:
            pairs.append((tensor, head.parts[part]))
        else:
            return False
    return all(same_values(a, b) if a and b else a is b for a, b in pairs)


def tie_in(
    base: Checkpoint, config: Mapping[str, Any], settings: AdapterConfig, changed: Collection[str]
) -> Tie | None:
    """Return the tie in the model as it was trained. `changed` has the adapter's names of tensors."""
    rows = text_setting(config, "vocab_size")
    tables = {name: each for name, each in base.items() if each.ndim == 2 and each.shape[0] == rows}
    embeddings = [name for name, each in tables.items() if role_of(name, each) is Role.EMBEDDING]
    if not embeddings:
        return None
    embedding = min(embeddings, key=len)
    above = embedding.removesuffix("shared.weight")
    copies = [f"{above}{side}coder.embed_tokens.weight" for side in ("en", "de") if above != embedding]

    classes = [*(config.get("architectures") or ()), settings.trained_class, settings.fields.get("task_type")]
    head = _head_of(embedding, tables, changed, config)
    # The config need not say that a head is untied, as some families are so by default.
    is_tied = (
        config.get("tie_word_embeddings", text_setting(config, "tie_word_embeddings")) is not False
        and any(str(each).endswith(_WITH_HEADS) for each in classes)
        and (head not in base or same_values(*(base[base.aliases.get(n, n)] for n in (embedding, head))))
    )
    is_decoder = any(str(each).endswith(_DECODERS) for each in classes) or "text_config" in config
    has_more = any(is_language_head(name) and name != head for name in base)
    can_part = is_decoder and not (has_more or copies or config.get("is_encoder_decoder"))
    return Tie(embedding, head if is_tied else None, tuple(copies), can_part) if is_tied or copies else None


def _head_of(
    embedding: str, tables: Collection[str], changed: Collection[str], config: Mapping[str, Any]
) -> str:
    """Return the head's name: the base's, or for an encoder the adapter's, or else the usual one."""
    stored = (name for name in tables if is_language_head(name))
    trained = (name for name in changed if is_language_head(name) and name.endswith(".decoder.weight"))
    above = embedding[: -len(_ABOVE_HEAD.sub("", embedding))]
    usual = f"{above}{_HEADS.get(str(config.get('model_type')), 'lm_head')}.weight"
    return next(stored, None) or next(trained, usual)
