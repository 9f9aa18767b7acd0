"""A transformers model ready to run on text: in float32, and with its weights still in their files."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from weightsmith.core import machine
from weightsmith.core.errors import InputError, UsageError
from weightsmith.core.units import some_of
from weightsmith.formats.model import Model
from weightsmith.sources.pretrained import Pretrained
from weightsmith.storage.workspace import Workspace
from weightsmith.torch.blocks import BlockRunner, find_blocks
from weightsmith.torch.errors import quietly
from weightsmith.torch.lazy import LazyTensor, lazy_state
from weightsmith.torch.live import named_tensors
from weightsmith.torch.pretrained import ModelBuilder, builder_for


@dataclass(frozen=True)
class LanguageModel:
    """A model that computes in float32, so that measurements show its weights and not its arithmetic."""

    module: Any
    weights: Model
    blocks: list[nn.Module]  # none if it can only run whole
    device: torch.device

    @staticmethod
    def of(builder: ModelBuilder, device: torch.device) -> "LanguageModel":
        weights = builder.pretrained.model
        options: dict[str, Any] = {
            "dtype": torch.float32,
            "output_loading_info": True,
            "ignore_mismatched_sizes": True,
        }
        with quietly():
            # Other implementations multiply by all the experts at once, and so hide each one's inputs.
            module, found = builder.build(
                state=lazy_state(weights.checkpoint), experts_implementation="eager", **options
            )
        # Encoders are often published without their pooler, which nothing here reads.
        missing = [name for name in found["missing_keys"] if "pooler" not in name.split(".")]
        if unfit := sorted([*missing, *(name for name, *_ in found["mismatched_keys"])]):
            raise InputError(
                f"{weights.label} does not fit the config of {builder.label}: it lacks "
                f"{some_of(unfit, 1)}, or has another shape there. Put its own config beside it."
            )
        for tensor in named_tensors(module).values():
            if not isinstance(tensor, LazyTensor):
                tensor.data = tensor.data.to(device)
        module.config.get_text_config().use_cache = module.config.use_cache = False
        return LanguageModel(module.requires_grad_(False), weights, find_blocks(module), device)

    @property
    def config(self) -> Any:
        return self.module.config.get_text_config()

    @property
    def is_encoder_decoder(self) -> bool:
        return bool(getattr(self.module.config, "is_encoder_decoder", False))

    def runner(self, windows: Sequence[torch.Tensor], workspace: Workspace) -> BlockRunner:
        return BlockRunner(
            self.module, self.blocks, [self.batch_of(each) for each in windows], workspace, self.device
        )

    def batch_of(self, window: torch.Tensor) -> dict[str, torch.Tensor]:
        """Return the model's inputs. An encoder reads the window's first half, and its decoder the second."""
        if not self.is_encoder_decoder:
            return {"input_ids": window}
        read, written = window.tensor_split(2, dim=1)
        start = getattr(self.module.config, "decoder_start_token_id", None) or 0
        return {
            "input_ids": read,
            "decoder_input_ids": nn.functional.pad(written[:, :-1], (1, 0), value=start),
        }

    def targets_of(self, window: torch.Tensor) -> torch.Tensor | None:
        """Return the tokens that the logits predict, from the first on, or None if it cannot generate."""
        if not self.module.can_generate():
            return None
        return window.tensor_split(2, dim=1)[1] if self.is_encoder_decoder else window[:, 1:]


def linear_layers(pretrained: Pretrained, trust_remote_code: bool) -> tuple[dict[str, str | None], set[str]]:
    """Return the stored tensor of each linear module, if it is one as it is, and all that are loaded."""
    with builder_for(pretrained, trust_remote_code) as builder:
        model = LanguageModel.of(builder, torch.device("cpu")).module
    weights = {name: each.weight for name, each in model.named_modules() if isinstance(each, nn.Linear)}
    layers = {
        name: each.sources[0] if isinstance(each, LazyTensor) and each.as_stored().is_read_as_is else None
        for name, each in weights.items()
    }
    return layers, {x for each in model.parameters() if isinstance(each, LazyTensor) for x in each.sources}


def device_named(name: str | None) -> torch.device:
    try:
        device = torch.device(name or "cpu")
    except RuntimeError:
        device = torch.device("meta")
    if device.type not in ("cpu", "cuda"):
        raise UsageError(f"--device is cpu, cuda or cuda:N, not {name!r}.")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"torch finds no GPU {name!r} here. Leave out --device, or install a CUDA build of torch."
        )
    return device


def free_memory(device: torch.device) -> int:
    return int(torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else machine.free_memory())
