"""timm's models. Its plain ResNets, also as DETR's backbone, become transformers' own, which need no timm."""

import re
from typing import Any

import transformers
from transformers import ResNetConfig

from weightsmith.formats.timm_configs import TimmConfig
from weightsmith.torch.export.recipe import Tensors

_DEPTHS = {
    "resnet18": ("basic", [2, 2, 2, 2]),
    "resnet34": ("basic", [3, 4, 6, 3]),
    "resnet50": ("bottleneck", [3, 4, 6, 3]),
    "resnet101": ("bottleneck", [3, 4, 23, 3]),
    "resnet152": ("bottleneck", [3, 8, 36, 3]),
}
_WIDTHS = {"basic": [64, 128, 256, 512], "bottleneck": [256, 512, 1024, 2048]}
_STRIDE = 32  # a dilated ResNet has a smaller one, and only timm builds those


def replace_timm_resnet(config: Any) -> dict[str, str]:
    """Put transformers' ResNet in the config if it names timm's. Returns how to rename the weights."""
    backbone: Any = getattr(config, "backbone_config", None)
    if getattr(backbone, "model_type", None) != "timm_backbone" or backbone.backbone not in _DEPTHS:
        return {}
    if getattr(backbone, "output_stride", None) not in (None, _STRIDE):
        return {}
    config.backbone_config = _resnet_config(
        backbone.backbone, num_channels=backbone.num_channels, out_indices=list(backbone.out_indices)
    )
    return {rf"\.model\.{old}": f".model.{new}" for old, new in _resnet_names().items()}


def timm_model(timm: TimmConfig, state: Tensors) -> tuple[Any, Any, Tensors]:
    """Return the class and the config of transformers that run the model, and its weights by their names."""
    channels, *sides = timm.input_size
    labels = dict(enumerate(timm.labels))
    options: dict[str, Any] = {"num_channels": channels, "image_size": sides, "id2label": labels}
    state = {name.removeprefix("timm_model."): weight for name, weight in state.items()}
    own = {key: value for key, value in timm.arguments.items() if not key.startswith(("drop_", "in_chans"))}
    if timm.architecture in _DEPTHS and own in ({}, {"global_pool": "avg"}):
        prefix = "resnet." if timm.labels else ""
        renames = {old: prefix + new for old, new in _resnet_names().items()} | {r"fc\.": "classifier.1."}
        for old, new in renames.items():
            state = {re.sub(f"^{old}", new, name): weight for name, weight in state.items()}
        kind = "ResNetForImageClassification" if timm.labels else "ResNetModel"
        config = _resnet_config(timm.architecture, **options)
    else:
        state = {f"timm_model.{name}": weight for name, weight in state.items()}
        kind = "TimmWrapperForImageClassification" if timm.labels else "TimmWrapperModel"
        config = transformers.TimmWrapperConfig(
            architecture=timm.architecture, model_args=timm.arguments, **options
        )
        config.pretrained_cfg = timm.data  # beside which transformers reads no preprocessor_config.json
    config.architectures = [kind]
    return getattr(transformers, kind), config, state


def _resnet_config(name: str, **options: Any) -> Any:
    block, depths = _DEPTHS[name]
    return ResNetConfig(layer_type=block, depths=depths, hidden_sizes=_WIDTHS[block], **options)


def _resnet_names() -> dict[str, str]:
    """Return patterns for the starts of timm's names, and what transformers has in their place."""
    renames = {r"conv1\.": "embedder.embedder.convolution.", r"bn1\.": "embedder.embedder.normalization."}
    parts = {r"downsample\.0": "shortcut.convolution", r"downsample\.1": "shortcut.normalization"}
    for step in range(3):
        parts[f"conv{step + 1}"] = f"layer.{step}.convolution"
        parts[f"bn{step + 1}"] = f"layer.{step}.normalization"
    for stage in range(4):
        for old, new in parts.items():
            renames[rf"layer{stage + 1}\.(\d+)\.{old}\."] = rf"encoder.stages.{stage}.layers.\1.{new}."
    return renames
