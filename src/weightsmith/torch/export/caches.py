"""A transformers cache as flat tensors, under Optimum's names."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers.cache_utils import (
    Cache,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    EncoderDecoderCache,
)

from weightsmith.core.errors import InputError
from weightsmith.sources.generators import CROSS, PAST, PRESENT
from weightsmith.torch.export.recipe import Tensors

# A window's layer is given all the keys, as a full one is, and the model's own mask hides the old ones.
_FLAT_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer)
_PARTS = {"key": "keys", "value": "values"}


@dataclass(frozen=True)
class CacheLayout:
    """A cache's tensors, by names such as `0.key` or `0.decoder.key`, in the order that clients expect."""

    heads: dict[str, tuple[int, int]]  # how many, and how wide
    sides: tuple[str, ...]
    layers: int

    @staticmethod
    def of(label: str, result: Any, tokens: int, has_encoder: bool) -> "CacheLayout":
        """Read the layout from a model's result for so many `tokens`. Refuse any but a key-value cache."""
        cache = next((value for value in result.values() if isinstance(value, Cache)), None)
        if cache is None:
            state = next((name for name, value in result.items() if name not in ("logits", "loss")), None)
            raise _refusal(label, f"keeps its state in {state!r}" if state else "returns no cache")
        is_paired = has_encoder and type(cache) is EncoderDecoderCache
        sides = (".decoder.", CROSS) if is_paired else (".",)
        caches = dict(zip(sides, _halves(cache), strict=False)) if is_paired else {".": cache}
        heads = {}
        for each in caches.values():
            if type(each) is not DynamicCache or has_encoder != is_paired:
                raise _refusal(label, f"has a {type(each).__name__}")
            if odd := [type(layer).__name__ for layer in each.layers if type(layer) not in _FLAT_LAYERS]:
                raise _refusal(label, f"has a {odd[0]} in its cache")
        layers = len(caches[sides[0]].layers)
        for name, tensor in _flattened(caches, layers).items():
            if tensor.ndim != 4 or (CROSS not in name and tensor.shape[2] > tokens):
                raise _refusal(
                    label, f"caches a tensor of the shape {list(tensor.shape)} for {tokens} tokens"
                )
            heads[name] = tensor.shape[1], tensor.shape[3]
        if not heads:
            raise _refusal(label, "leaves its cache empty")
        return CacheLayout(heads, sides, layers)

    def filled(self, tensors: Tensors) -> Any:
        """Return a cache that holds the `past_key_values.*` among these."""
        halves = [DynamicCache() for _ in self.sides]
        for side, half in zip(self.sides, halves, strict=True):
            for index in range(self.layers):
                half.layers.append(layer := DynamicLayer())
                if f"{index}{side}key" in self.heads:
                    keys, values = (tensors[f"{PAST}{index}{side}{part}"] for part in _PARTS)
                    layer.lazy_initialization(keys, values)
                    layer.keys, layer.values = keys, values
        return EncoderDecoderCache(*halves) if len(halves) > 1 else halves[0]

    def presents(self, cache: Any) -> Tensors:
        flat = _flattened(dict(zip(self.sides, _halves(cache), strict=True)), self.layers)
        return {PRESENT + name: flat[name] for name in self.heads}


def _halves(cache: Any) -> list[Any]:
    is_paired = isinstance(cache, EncoderDecoderCache)
    return [cache.self_attention_cache, cache.cross_attention_cache] if is_paired else [cache]


def _flattened(caches: dict[str, Any], layers: int) -> dict[str, torch.Tensor]:
    """Return the cache's tensors by name, leaving out layers that share another's keys."""
    return {
        f"{index}{side}{part}": getattr(cache.layers[index], attribute)
        for index in range(layers)
        for side, cache in caches.items()
        for part, attribute in _PARTS.items()
        if index < len(cache.layers) and cache.layers[index].is_initialized
    }


def _refusal(label: str, fault: str) -> InputError:
    return InputError(
        f"{label} {fault}, and --cache can export only a key and a value for each token and layer. Export it "
        "without --cache."
    )
