"""Calibrating a transformers model on a text."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from weightsmith.core.progress import progress
from weightsmith.formats.model import Model
from weightsmith.formats.statistics import TensorFinder, digest_of
from weightsmith.shrink.statistics import LayerStatistics
from weightsmith.storage.locations import Location
from weightsmith.torch.calibration.entry import checkpoint_of
from weightsmith.torch.calibration.gathering import gather_statistics
from weightsmith.torch.drift import build_in_float32, using_threads
from weightsmith.torch.pretrained import Blueprint
from weightsmith.torch.retelling import quietly
from weightsmith.torch.text import read_windows


def gather_from_text(
    blueprint: Blueprint, weights: Model, text: Location, tokens: int, threads: int | None
) -> tuple[dict[str, LayerStatistics], list[int]]:
    """Statistics under the names that the weight file has, and the length of each window of the text."""
    with quietly():
        tokenizer = blueprint.tokenizer()
    model = build_in_float32(blueprint, weights, threads)
    windows = read_windows(text, tokenizer, model.config, tokens)
    remedy = "If it needs more than text, export it and use --inputs, or use weightsmith.torch.calibrate."
    with quietly(), using_threads(threads):
        layers = gather_statistics(model, _batches(model.config, windows), remedy=remedy)

    loaded, finder = checkpoint_of(model), TensorFinder(weights.checkpoint)
    stored = {
        copy: layer
        for name, layer in layers.items()
        for tied in (name, *(alias for alias, first in loaded.aliases.items() if first == name))
        if (copy := finder.find(tied, loaded[name].shape, digest_of(loaded[name])))
    }
    return stored, [window.numel() for window in windows]


def _batches(config: Any, windows: Sequence[torch.Tensor]) -> Iterator[dict[str, torch.Tensor]]:
    with progress("Calibrating", len(windows)) as advance:
        for window in windows:
            batch = {"input_ids": window}
            if getattr(config, "is_encoder_decoder", False):
                # With no targets to hand, the decoder reads the text that comes next in the same window.
                batch["input_ids"], rest = window.tensor_split(2, dim=1)
                start = getattr(config, "decoder_start_token_id", None) or 0
                batch["decoder_input_ids"] = torch.nn.functional.pad(rest[:, :-1], (1, 0), value=start)
            yield batch
            advance(1)
