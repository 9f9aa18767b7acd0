"""Replacing timm's ResNet, which DETR and its kin name, by transformers' own, which needs no torchvision."""

from typing import Any

from transformers import ResNetConfig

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
    block, depths = _DEPTHS[backbone.backbone]
    config.backbone_config = ResNetConfig(  # type: ignore[call-arg]
        num_channels=backbone.num_channels,
        layer_type=block,
        depths=depths,
        hidden_sizes=_WIDTHS[block],
        out_indices=list(backbone.out_indices),
    )
    renames = {
        r"\.model\.conv1\.": ".model.embedder.embedder.convolution.",
        r"\.model\.bn1\.": ".model.embedder.embedder.normalization.",
    }
    parts = {r"downsample\.0": "shortcut.convolution", r"downsample\.1": "shortcut.normalization"}
    for step in range(3):
        parts[f"conv{step + 1}"] = f"layer.{step}.convolution"
        parts[f"bn{step + 1}"] = f"layer.{step}.normalization"
    for stage in range(4):
        for old, new in parts.items():
            renames[rf"\.layer{stage + 1}\.(\d+)\.{old}\."] = rf".encoder.stages.{stage}.layers.\1.{new}."
    return renames
