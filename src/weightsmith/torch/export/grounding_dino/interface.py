"""The recipe for transformers' GroundingDINO: six inputs, two outputs, and no size frozen."""

import math
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from weightsmith.core.errors import UsageError
from weightsmith.onnx.grounding_dino.captions import END, PERIOD, START, text_inputs
from weightsmith.torch.export.adjustments import replaced
from weightsmith.torch.export.grounding_dino.attention import LOWEST_OPSET, deformable_attention
from weightsmith.torch.export.recipe import Axes, Recipe, Tensors

_AXES: dict[str, Axes] = {
    "img": ("batch", 3, "height", "width"),
    "input_ids": ("batch", "tokens"),
    "attention_mask": ("batch", "tokens"),
    "position_ids": ("batch", "tokens"),
    "token_type_ids": ("batch", "tokens"),
    "text_token_mask": ("batch", "tokens", "tokens"),
}
_FINEST_STRIDE = 8


def is_grounding_dino(model: torch.nn.Module) -> bool:
    return any(kind.__name__ == "GroundingDinoForObjectDetection" for kind in type(model).__mro__)


def grounding_dino_recipe(label: str, model: Any, target: str, opset: int) -> Recipe:
    if opset < LOWEST_OPSET:
        raise UsageError(f"GroundingDINO needs opset {LOWEST_OPSET} or later, for GridSample, not {opset}.")
    config = model.config
    # The image must have a position for each query to start from.
    side = max(64, _FINEST_STRIDE * math.ceil(math.sqrt(config.num_queries)))

    def sizes(batch: int, height: int, width: int, tokens: int) -> dict[str, int]:
        return {"batch": batch, "height": height, "width": width, "tokens": min(tokens, config.max_text_len)}

    def sample(shapes: Mapping[str, tuple[int, ...]], generator: torch.Generator) -> Tensors:
        rows, length = shapes["input_ids"]
        if length > config.max_text_len:
            raise UsageError(f"{label} takes at most {config.max_text_len} tokens, not {length}.")
        captions = [
            _caption(max(length - 2 * row, min(length, 4)), config.text_config.vocab_size, generator)
            for row in range(rows)
        ]
        text = {name: torch.from_numpy(array) for name, array in text_inputs(captions).items()}
        return {"img": torch.randn(shapes["img"], generator=generator), **text}

    return Recipe(
        label=label,
        model=model,
        axes=_AXES,
        sizes=sizes(2, side, side + 32, 8),
        check_sizes=[sizes(3, side + 37, side + 3, 13), sizes(1, 800, 1200, 4)],
        sample=sample,
        call=partial(_call, model),
        traced=partial(_call_traceably, model, target),
    )


def _caption(length: int, vocabulary: int, generator: torch.Generator) -> list[int]:
    """Return random words in phrases of two, each closed by a period."""
    ids = torch.randint(vocabulary, (length,), generator=generator)
    ids[3::3] = PERIOD
    ids[-2:-1], ids[0], ids[-1] = PERIOD, START, END
    return (ids % vocabulary).tolist()


def _call(model: Any, inputs: Tensors) -> Tensors:
    result = model(
        pixel_values=inputs["img"],
        input_ids=inputs["input_ids"],
        token_type_ids=inputs["token_type_ids"],
        attention_mask=inputs["attention_mask"],
        return_dict=True,
    )
    return {"logits": result.logits, "boxes": result.pred_boxes}


def _call_traceably(model: Any, target: str, inputs: Tensors) -> Tensors:
    def given_masks(*args: object, **kwargs: object) -> tuple[torch.Tensor, torch.Tensor]:
        return inputs["text_token_mask"], inputs["position_ids"]

    with ExitStack() as stack:
        # The model derives these two from the ids with isin and cummax, which ONNX lacks.
        modeling = sys.modules[type(model.model).__module__]
        stack.enter_context(
            replaced(modeling, "generate_masks_with_special_tokens_and_transfer_map", given_masks)
        )
        for module in model.modules():
            if isinstance(module, modeling.MultiScaleDeformableAttention):
                stack.enter_context(replaced(module, "forward", partial(deformable_attention, target)))
        return _call(model, inputs)
