"""Sampling text from a model that has transformers' tokenizer: a module, or an ONNX graph."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from transformers import Cache

from weightsmith.core.dtypes import Array
from weightsmith.core.notes import note
from weightsmith.core.progress import tell
from weightsmith.core.units import format_bytes, plural
from weightsmith.formats.configs import ModelFiles
from weightsmith.formats.model import Model
from weightsmith.sources.generators import IDS, STATES
from weightsmith.text.sampler import LENGTH, Step, Writer
from weightsmith.text.tokenizer import Tokenizer
from weightsmith.torch.errors import explained, quietly
from weightsmith.torch.language import LanguageModel, free_memory
from weightsmith.torch.lazy import StoredDtypeCache

if TYPE_CHECKING:
    from weightsmith.onnx.runtime.sessions import Session

_LEAST_CACHE = 400e6
_GIVE_TEXT = "Give it some with --text FILE --no-blend."


class ModuleWriter(Writer):
    def __init__(self, model: LanguageModel, tokenizer: Any) -> None:
        ends = getattr(getattr(model.module, "generation_config", None), "eos_token_id", None)
        super().__init__(model.weights.label, _adapted(tokenizer, model.config, ends))
        self._model, self._known = model, len(tokenizer)

    def _is_causal(self) -> bool:
        if self._model.is_encoder_decoder or not self._model.module.can_generate():
            return False
        failure = explained(f"{self.label} cannot write text", _GIVE_TEXT)
        with failure, quietly(), torch.no_grad(), StoredDtypeCache(self._model.device, 0).active():
            return bool(self._forward(torch.zeros((1, 1), dtype=torch.long), {})[1])

    def _start(self, rows: int) -> Step:
        cache: dict[str, Cache] = {}

        def step(ids: Array) -> Array:
            nonlocal cache
            logits, cache = self._forward(torch.from_numpy(ids), cache)
            return logits[:, : self._known].float().numpy()

        return step

    def _forward(self, ids: torch.Tensor, cache: dict[str, Cache]) -> tuple[torch.Tensor, dict[str, Cache]]:
        outputs = self._model.module(input_ids=ids.to(self._model.device), use_cache=True, **cache)
        # Its name differs between families, and between releases of transformers.
        cache = {name: each for name, each in outputs.items() if isinstance(each, Cache)}
        return outputs.logits[:, -1].cpu(), cache

    @contextmanager
    def _ready(self, tokens: int) -> Iterator[int]:
        weight_budget, cache_budget = _memory_budgets(self._model, tokens)
        with (
            explained(f"{self.label} cannot write text", _GIVE_TEXT),
            quietly(),
            torch.no_grad(),
            StoredDtypeCache(self._model.device, weight_budget).active(),
        ):
            yield _texts_within(cache_budget, self._model.config)


class GraphWriter(Writer):
    """The graph must be a decoder with a key-value cache."""

    def __init__(self, graph: Model, tokenizer: Any, config: Any, threads: int | None) -> None:
        super().__init__(graph.label, _adapted(tokenizer, config, ModelFiles.beside(graph).stop_tokens()))
        self._graph, self._config, self._known, self._threads = graph, config, len(tokenizer), threads

    @cached_property
    def _session(self) -> "Session":
        from weightsmith.onnx.runtime.sessions import Session  # the torch extra alone does not bring it

        return Session(self._graph, threads=self._threads)

    def _is_causal(self) -> bool:
        if self._config.is_encoder_decoder or self._session.cache is None:
            return False
        return all(each.name != STATES for each in self._session.inputs)

    def _start(self, rows: int) -> Step:
        decoding = self._session.decoding({IDS: np.zeros((rows, 1), np.int64)})
        return lambda ids: decoding.step(ids)[:, -1, : self._known].astype(np.float32)

    @contextmanager
    def _ready(self, tokens: int) -> Iterator[int]:
        with explained(f"{self.label} cannot write text", _GIVE_TEXT):
            yield _texts_within(_LEAST_CACHE, self._config)


def _adapted(tokenizer: Any, config: Any, ends: Any) -> Tokenizer:
    def chat(messages: list[Any], replies: bool) -> str:
        return str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=replies))

    size = getattr(config, "vocab_size", math.inf)
    special = {*tokenizer.all_special_ids, *tokenizer.get_added_vocab().values()}
    return Tokenizer(
        encode=lambda text, framed: tokenizer(text, add_special_tokens=framed, verbose=False)["input_ids"],
        chat=chat if tokenizer.chat_template else None,
        size=size,
        ordinary=[token for token in range(len(tokenizer)) if token < size and token not in special],
        ends={tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])},
        limits=(int(tokenizer.model_max_length), getattr(config, "max_position_embeddings", None)),
    )


def _texts_within(cache_bytes: float, config: Any) -> int:
    """Return the number of texts whose keys and values fit."""
    config = config.per_layer_config[0] if getattr(config, "is_heterogeneous", False) else config
    heads = getattr(config, "num_attention_heads", 1)
    width = getattr(config, "head_dim", None) or getattr(config, "hidden_size", 0) // heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    each = 8 * LENGTH * getattr(config, "num_hidden_layers", 1) * kv_heads * width
    return max(1, int(cache_bytes / (each or 1)))


def _memory_budgets(model: LanguageModel, tokens: int) -> tuple[float, float]:
    """Return the bytes that the weights may take, and those that the cache may."""
    size = sum(tensor.nbytes for tensor in model.weights.checkpoint.distinct().values())
    spare = 0.8 * free_memory(model.device) - 4 * max(each.numel() for each in model.module.parameters())
    cache = min(max(_LEAST_CACHE, size / 2), spare / 3)
    if size > spare - cache:
        slow = (
            f"The weights take {format_bytes(size)} and do not fit in memory, so writing text means "
            "reading them again for each token. --text with --no-blend is much faster."
        )
        tell(slow)
        note(slow)
    else:
        tell(
            f"The model writes {plural(tokens, 'token')} of its own, which is slow on a CPU. "
            f"To hasten that, it takes up to {format_bytes(size + cache)} of spare memory."
        )
    return spare - cache, cache
