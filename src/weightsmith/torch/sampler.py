"""Text that a causal model writes itself, which is calibration data that no user has to find."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import torch
from transformers import Cache

from weightsmith.core.notes import note
from weightsmith.core.progress import progress, tell
from weightsmith.core.units import format_bytes, plural
from weightsmith.formats.configs import ModelFiles
from weightsmith.formats.model import Model
from weightsmith.sources.generators import IDS, STATES
from weightsmith.torch.errors import explained, quietly
from weightsmith.torch.language import LanguageModel, free_memory
from weightsmith.torch.lazy import StoredDtypeCache

if TYPE_CHECKING:
    from weightsmith.onnx.runtime.sessions import Session

# Takes the next token of each text, as [rows, 1], and gives the logits that follow, as [rows, vocabulary].
Step: TypeAlias = Callable[[torch.Tensor], torch.Tensor]

WINDOW = 512
_LENGTH = 256  # many short texts are more varied than a few long ones
_LEAST_CACHE = 400e6
_TOP_P = 0.95
_REDRAWS = 3
_CHAT_ONE_IN = 4
_PLACEHOLDER = "\x00"  # stands for what the user says, while the chat template is rendered
_GIVE_TEXT = "Give it some with --text FILE --no-blend."


class Writer(ABC):
    """Samples text from a model, if it `can_write`."""

    def __init__(self, label: str, tokenizer: Any, config: Any, ends: Any) -> None:
        self.label, self.tokenizer, self.config = label, tokenizer, config
        self.ends = {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}

    @cached_property
    def can_write(self) -> bool:
        return self._is_causal()

    def write(self, tokens: int, seed: int = 0) -> torch.Tensor:
        """Sample about `tokens` tokens, and return them with one text in each row.

        Each step reads every weight, so as many texts as fit are written at once.
        """
        length = window_length(self.tokenizer, self.config, min(_LENGTH, tokens))
        count = max(1, round(tokens / length))
        generator = torch.Generator().manual_seed(seed)
        prompter, texts = _Prompter(self, generator), []
        with explained(f"{self.label} cannot write text", _GIVE_TEXT), self._ready(tokens) as cache_budget:
            at_once = max(1, int(cache_budget / (_cache_bytes(self.config) or 1)))
            batches = torch.arange(count).tensor_split(-(-count // at_once))
            with progress("Writing text", len(batches) * length) as advance:
                for rows in batches:
                    prompts = [prompter.opening(int(row)) for row in rows]
                    written = [torch.tensor([prompt.popleft() for prompt in prompts])]
                    step = self._start(len(rows))
                    for _ in range(1, length):
                        logits = step(written[-1][:, None])[:, : len(self.tokenizer)]
                        drawn = _draw(logits, generator).tolist()
                        written.append(
                            torch.tensor(list(map(prompter.next_token, rows.tolist(), prompts, drawn)))
                        )
                        advance(1)
                    texts.append(torch.stack(written, dim=1))
        return torch.cat(texts)

    @abstractmethod
    def _is_causal(self) -> bool:
        """Return whether it predicts a token from those before it alone, and keeps a cache of them."""

    @abstractmethod
    def _start(self, rows: int) -> Step:
        """Begin `rows` texts with an empty cache, and return the function that decodes a step."""

    def _ready(self, tokens: int) -> AbstractContextManager[float]:
        """Keep the model ready to write, and give the bytes that its cache may take."""
        return nullcontext(_LEAST_CACHE)


class ModuleWriter(Writer):
    """Samples text from a transformers model."""

    def __init__(self, model: LanguageModel, tokenizer: Any) -> None:
        ends = getattr(getattr(model.module, "generation_config", None), "eos_token_id", None)
        super().__init__(model.weights.label, tokenizer, model.config, ends)
        self._model = model

    def _is_causal(self) -> bool:
        if self._model.is_encoder_decoder or not self._model.module.can_generate():
            return False
        failure = explained(f"{self.label} cannot write text", _GIVE_TEXT)
        with failure, quietly(), torch.no_grad(), StoredDtypeCache(self._model.device, 0).active():
            return bool(self._forward(torch.zeros((1, 1), dtype=torch.long), {})[1])

    def _start(self, rows: int) -> Step:
        cache: dict[str, Cache] = {}

        def step(ids: torch.Tensor) -> torch.Tensor:
            nonlocal cache
            logits, cache = self._forward(ids, cache)
            return logits

        return step

    def _forward(self, ids: torch.Tensor, cache: dict[str, Cache]) -> tuple[torch.Tensor, dict[str, Cache]]:
        outputs = self._model.module(input_ids=ids.to(self._model.device), use_cache=True, **cache)
        # Its name differs between families, and between releases of transformers.
        cache = {name: each for name, each in outputs.items() if isinstance(each, Cache)}
        return outputs.logits[:, -1].cpu(), cache

    @contextmanager
    def _ready(self, tokens: int) -> Iterator[float]:
        weight_budget, cache_budget = _memory_budgets(self._model, tokens)
        with quietly(), torch.no_grad(), StoredDtypeCache(self._model.device, weight_budget).active():
            yield cache_budget


class GraphWriter(Writer):
    """Samples text from an ONNX model, which must be a decoder with a key-value cache."""

    def __init__(self, graph: Model, tokenizer: Any, config: Any, threads: int | None) -> None:
        super().__init__(graph.label, tokenizer, config, ModelFiles.beside(graph).stop_tokens())
        self._graph, self._threads = graph, threads

    @cached_property
    def _session(self) -> "Session":
        from weightsmith.onnx.runtime.sessions import Session  # the torch extra alone does not bring it

        return Session(self._graph, threads=self._threads)

    def _is_causal(self) -> bool:
        if self.config.is_encoder_decoder or self._session.cache is None:
            return False
        return all(each.name != STATES for each in self._session.inputs)

    def _start(self, rows: int) -> Step:
        decoding = self._session.decoding({IDS: np.zeros((rows, 1), np.int64)})
        return lambda ids: torch.tensor(decoding.step(ids.numpy())[:, -1]).float()


def window_length(tokenizer: Any, config: Any, most: int = WINDOW) -> int:
    limits = (most, tokenizer.model_max_length, getattr(config, "max_position_embeddings", None))
    return int(min(each for each in limits if each and each > 0))


def special_tokens_around(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Return the tokens that the tokenizer puts before and after any text."""
    bare, framed = (tokenizer("a", add_special_tokens=flag)["input_ids"] for flag in (False, True))
    start = next((at for at in range(len(framed)) if framed[at : at + len(bare)] == bare), None)
    return ([], []) if start is None else (framed[:start], framed[start + len(bare) :])


def _cache_bytes(config: Any) -> int:
    """Return the size of one sample's keys and values."""
    heads = getattr(config, "num_attention_heads", 1)
    width = getattr(config, "head_dim", None) or getattr(config, "hidden_size", 0) // heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    return int(8 * _LENGTH * getattr(config, "num_hidden_layers", 1) * kv_heads * width)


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
            f"That takes up to {format_bytes(size + cache)} of memory."
        )
    return spare - cache, cache


def as_windows(texts: torch.Tensor) -> list[torch.Tensor]:
    return list(texts.split(max(1, WINDOW // texts.shape[1])))


class _Prompter:
    """Starts each text from a random token, or as a user's turn, which the model then writes too."""

    def __init__(self, writer: Writer, generator: torch.Generator) -> None:
        self._generator, self._ends, tokenizer = generator, writer.ends, writer.tokenizer
        special = set(tokenizer.all_special_ids) | set(tokenizer.get_added_vocab().values())
        size = min(len(tokenizer), writer.config.vocab_size)
        self._ordinary = [token for token in range(size) if token not in special] or list(range(size))
        self._opening = special_tokens_around(tokenizer)[0]
        self._user_turn = self._reply = list[int]()
        if tokenizer.chat_template:
            with explained("The chat template cannot be rendered", _GIVE_TEXT):
                turn = [{"role": "user", "content": _PLACEHOLDER}]
                chat = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
            before, _, after = chat.partition(_PLACEHOLDER)
            self._user_turn, self._reply = (
                tokenizer(each, add_special_tokens=False)["input_ids"] for each in (before, after)
            )
        self._asking: set[int] = set()  # the rows in which the user has not finished

    def opening(self, row: int) -> deque[int]:
        if self._user_turn and row % _CHAT_ONE_IN == _CHAT_ONE_IN - 1:
            self._asking.add(row)
            return deque(self._user_turn)
        pick = int(torch.randint(len(self._ordinary), (), generator=self._generator))
        return deque([*self._opening, self._ordinary[pick]])

    def next_token(self, row: int, prompt: deque[int], drawn: int) -> int:
        """Return the prompt's next token, or else the one drawn. A text that ends is followed by another."""
        if not prompt and drawn in self._ends:
            if row in self._asking and self._reply:
                self._asking.remove(row)
                prompt.extend(self._reply)
            else:
                prompt.extend([drawn, *self.opening(row)])
        return prompt.popleft() if prompt else drawn


def _draw(logits: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Sample from the nucleus (top-p) by rejection, which needs no sorting."""
    probabilities = logits.softmax(-1)
    sums = probabilities.cumsum(-1)
    places = torch.rand(len(logits), 1 + _REDRAWS, generator=generator) * sums[:, -1:]
    tries = torch.searchsorted(sums, places).clamp_(max=logits.shape[1] - 1)
    drawn = tries[:, :1]
    for again in tries[:, 1:].split(1, dim=1):
        likelier = (probabilities * (probabilities > probabilities.gather(1, drawn))).sum(-1, keepdim=True)
        if not (outside := likelier >= _TOP_P).any():
            break
        drawn = torch.where(outside, again, drawn)
    return drawn[:, 0]
