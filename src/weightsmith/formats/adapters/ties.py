"""A head that is tied to the embedding. If an adapter changes the two differently, they must part."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.roles import role_of
from weightsmith.core.strided import transpose
from weightsmith.core.tensor import Role, same_values
from weightsmith.core.wrappers import INNER_WRAPPERS, OUTER_WRAPPERS
from weightsmith.formats.adapters.modules import TOKENS, TensorChange
from weightsmith.formats.adapters.settings import AdapterConfig
from weightsmith.formats.configs import text_setting

_ABOVE_HEAD = re.compile(rf"(({'|'.join([*INNER_WRAPPERS, *OUTER_WRAPPERS, 'language_model'])})\.)*")
_DECODERS = ("ForCausalLM", "LMHeadModel")
_WITH_HEADS = (*_DECODERS, "ForConditionalGeneration", "ForMaskedLM", "ForPreTraining")
_MIRRORED = {"lora_embedding_A": "lora_B", "lora_embedding_B": "lora_A"}  # each the other's transpose


@dataclass(frozen=True)
class Tie:
    embedding: str
    head: str  # which the base may not store
    can_part: bool  # untying T5 also drops a scale, and the heads of encoders have names of their own

    def uses(
        self, changes: Mapping[str, TensorChange], settings: AdapterConfig
    ) -> tuple[TensorChange, TensorChange]:
        """Return all that PEFT does to the table as the embedding, and all that it does to it as the head.

        A saved table is both's, unless it is the copy of one module. So are the embedding's trained rows,
        unless the head has its own.
        """
        embedding, head = (
            changes.get(name, TensorChange(name.rpartition(".")[0])) for name in (self.embedding, self.head)
        )
        shared = (each.whole for each in (embedding, head) if not settings.is_saved_whole(f"{each.module}."))
        table = next(filter(None, shared), None)
        embedding, head = (replace(each, whole=each.whole or table) for each in (embedding, head))
        if TOKENS in embedding.parts and TOKENS not in head.parts:
            head = replace(head, parts=head.parts | {TOKENS: embedding.parts[TOKENS]}, rows=embedding.rows)
        return embedding, head


def are_alike(embedding: TensorChange, head: TensorChange, settings: AdapterConfig) -> bool:
    """Return whether two changes give the same table."""
    if embedding.rows != head.rows or {_MIRRORED.get(part, part) for part in embedding.parts} != {
        *head.parts
    }:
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


def tie_in(base: Checkpoint, config: Mapping[str, Any]) -> Tie | None:
    architecture = "".join(map(str, config.get("architectures") or ()))
    is_tied = config.get("tie_word_embeddings", text_setting(config, "tie_word_embeddings"))
    if is_tied is False or not architecture.endswith(_WITH_HEADS):
        return None
    rows = text_setting(config, "vocab_size")
    tables = {name: role_of(name, t) for name, t in base.items() if t.ndim == 2 and t.shape[0] == rows}
    embeddings = [name for name, role in tables.items() if role is Role.EMBEDDING]
    if not embeddings:
        return None
    embedding = min(embeddings, key=len)  # Gemma 3n has another for each layer
    head = next((name for name in tables if name not in embeddings), _head_beside(embedding))
    if head in base and not _is_one(base, embedding, head):
        return None  # the config need not say so, as some families are untied by default
    is_decoder = architecture.endswith(_DECODERS) or "text_config" in config
    return Tie(embedding, head, is_decoder and not config.get("is_encoder_decoder"))


def _head_beside(embedding: str) -> str:
    above = _ABOVE_HEAD.match(embedding)
    return f"{above[0] if above else ''}lm_head.weight"


def _is_one(base: Checkpoint, *names: str) -> bool:
    a, b = (base[base.aliases.get(name, name)] for name in names)
    return same_values(a, b)
