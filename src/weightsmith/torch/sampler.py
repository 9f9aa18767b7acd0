"""Text that a causal model writes itself, which is calibration data that no user has to find."""

from collections import deque
from typing import Any

import torch
from transformers import Cache

from weightsmith.core.errors import InputError
from weightsmith.core.progress import progress, tell
from weightsmith.core.units import format_bytes, plural
from weightsmith.torch.errors import explained, quietly
from weightsmith.torch.language import LanguageModel, free_memory
from weightsmith.torch.lazy import NarrowPager
from weightsmith.torch.text import WINDOW, frame_of, window_length

_LENGTH = 256  # many short texts are more varied than a few long ones
_LEAST_CACHE = 400e6
_TOP_P = 0.95
_REDRAWS = 3
_CHAT_ONE_IN = 4
_MARK = "\x00"  # stands for what the user says, while the chat template is rendered


def require_causal(model: LanguageModel) -> None:
    if model.is_encoder_decoder or not model.module.can_generate():
        raise InputError(
            f"{model.weights.label} is a {type(model.module).__name__}, which cannot write its own text. "
            "Give it some with --text FILE."
        )


def cache_bytes(config: Any) -> int:
    """Of the keys and values of one sample."""
    heads = getattr(config, "num_attention_heads", 1)
    width = getattr(config, "head_dim", None) or getattr(config, "hidden_size", 0) // heads
    return int(
        8
        * _LENGTH
        * getattr(config, "num_hidden_layers", 1)
        * (getattr(config, "num_key_value_heads", None) or heads)
        * width
    )


def sample_texts(
    model: LanguageModel, tokenizer: Any, tokens: int, notes: list[str], seed: int = 0
) -> torch.Tensor:
    """About `tokens` tokens, a text in each row.

    Each step reads every weight, so as many texts as fit are written at once.
    """
    weight_room, cache_room = _rooms(model, tokens, notes)
    length = window_length(tokenizer, model.config, min(_LENGTH, tokens))
    count = max(1, round(tokens / length))
    generator = torch.Generator().manual_seed(seed)
    opener = _Opener(model, tokenizer, generator)
    batches = torch.arange(count).tensor_split(
        -(-count // max(1, int(cache_room / (cache_bytes(model.config) or 1))))
    )
    failure = explained(f"{model.weights.label} cannot write text", "Give it some with --text FILE.")
    texts = []
    with (
        failure,
        quietly(),
        torch.no_grad(),
        NarrowPager(model.device, weight_room).active(),
        progress("Writing text", len(batches) * length) as advance,
    ):
        for rows in batches:
            scripts = [opener.opening(int(row)) for row in rows]
            written, cache = [torch.tensor([script.popleft() for script in scripts])], dict[str, Cache]()
            for _ in range(1, length):
                outputs = model.module(
                    input_ids=written[-1][:, None].to(model.device), use_cache=True, **cache
                )
                # Its name differs between families, and between releases of transformers.
                cache = {name: each for name, each in outputs.items() if isinstance(each, Cache)}
                if not cache:
                    raise ValueError("it keeps no cache of earlier tokens")
                drawn = _draw(outputs.logits[:, -1, : len(tokenizer)].cpu(), generator).tolist()
                written.append(torch.tensor(list(map(opener.next_token, rows.tolist(), scripts, drawn))))
                advance(1)
            texts.append(torch.stack(written, dim=1))
    return torch.cat(texts)


def _rooms(model: LanguageModel, tokens: int, notes: list[str]) -> tuple[float, float]:
    """The memory for the weights, and for the cache."""
    size = sum(tensor.nbytes for tensor in model.weights.checkpoint.distinct().values())
    spare = 0.8 * free_memory(model.device) - 4 * max(each.numel() for each in model.module.parameters())
    cache = min(max(_LEAST_CACHE, size / 2), spare / 3)
    if size > spare - cache:
        notes.append(
            f"The weights take {format_bytes(size)} and do not fit in memory, so writing text means "
            "reading them again for each token. --text is much faster."
        )
        tell(notes[-1])
    else:
        tell(
            f"With no --text, the model writes {plural(tokens, 'token')} of its own, which is slow on a CPU. "
            f"That takes up to {format_bytes(size + cache)} of memory."
        )
    return spare - cache, cache


def as_windows(texts: torch.Tensor) -> list[torch.Tensor]:
    return list(texts.split(max(1, WINDOW // texts.shape[1])))


class _Opener:
    """Starts each text from a random token, or as a user's turn, which the model then writes too."""

    def __init__(self, model: LanguageModel, tokenizer: Any, generator: torch.Generator) -> None:
        self._generator = generator
        special = set(tokenizer.all_special_ids) | set(tokenizer.get_added_vocab().values())
        size = min(len(tokenizer), model.config.vocab_size)
        self._ordinary = [token for token in range(size) if token not in special] or list(range(size))
        ends = model.module.generation_config.eos_token_id
        self._ends = {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}
        self._opening = frame_of(tokenizer)[0]
        self._user_turn = self._reply = list[int]()
        if tokenizer.chat_template:
            with explained("The chat template cannot be rendered", "Give some text with --text FILE."):
                turn = [{"role": "user", "content": _MARK}]
                chat = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
            before, _, after = chat.partition(_MARK)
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

    def next_token(self, row: int, script: deque[int], drawn: int) -> int:
        """What the script dictates, or else what was drawn. A text that ends is followed by another."""
        if not script and drawn in self._ends:
            if row in self._asking and self._reply:
                self._asking.remove(row)
                script.extend(self._reply)
            else:
                script.extend([drawn, *self.opening(row)])
        return script.popleft() if script else drawn


def _draw(logits: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Nucleus sampling, by drawing again when a token lies outside it, which needs no sorting."""
    chances = logits.softmax(-1)
    sums = chances.cumsum(-1)
    places = torch.rand(len(logits), 1 + _REDRAWS, generator=generator) * sums[:, -1:]
    tries = torch.searchsorted(sums, places).clamp_(max=logits.shape[1] - 1)
    drawn = tries[:, :1]
    for again in tries[:, 1:].split(1, dim=1):
        likelier = (chances * (chances > chances.gather(1, drawn))).sum(-1, keepdim=True)
        if not (outside := likelier >= _TOP_P).any():
            break
        drawn = torch.where(outside, again, drawn)
    return drawn[:, 0]
