"""The config that timm saves with a model, and the preprocessing that it describes."""

import math
from dataclasses import dataclass
from typing import Any

from weightsmith.core.errors import InputError
from weightsmith.formats.configs import CONFIG, ModelFiles

_RESAMPLING = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # in Pillow's order
# What timm takes for a setting that is left out.
_DEFAULTS: dict[str, Any] = {
    "num_classes": 1000,
    "input_size": (3, 224, 224),
    "interpolation": "bicubic",
    "crop_pct": 0.875,
    "crop_mode": "center",
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
}


@dataclass(frozen=True)
class TimmConfig:
    label: str
    architecture: str
    arguments: dict[str, Any]  # of the architecture's constructor
    labels: list[str]  # one for each class. A model without a head has none.
    input_size: tuple[int, int, int]  # the channels, the height and the width
    data: dict[str, Any]  # its `pretrained_cfg`

    @staticmethod
    def of(files: ModelFiles) -> "TimmConfig | None":
        """Return None if the config is another library's. Old ones hold `pretrained_cfg` at their top."""
        fields = files.fields(CONFIG)
        if "architecture" not in fields or fields.get("model_type", "timm_wrapper") != "timm_wrapper":
            return None
        try:
            given = fields.get("pretrained_cfg") or fields
            data = _DEFAULTS | {key: value for key, value in given.items() if value is not None}
            arguments = dict(fields.get("model_args") or {})
            count = int(arguments.pop("num_classes", fields.get("num_classes", data["num_classes"])))
            names = fields.get("label_names") or data.get("label_names") or ()
            named = names.items() if isinstance(names, dict) else enumerate(names)
            labels = {int(index): str(name) for index, name in named}
            channels, height, width = map(int, data["input_size"])
            if data.get("fixed_input_size") and (side := arguments.get("img_size")):
                height, width = side if isinstance(side, list) else (side, side)
            is_bare = fields.get("architectures") == ["TimmWrapperModel"]
            return TimmConfig(
                files.label_of(CONFIG),
                fields["architecture"].partition(".")[0],
                arguments,
                [] if is_bare else [labels.get(index, f"LABEL_{index}") for index in range(count)],
                (int(arguments.get("in_chans", channels)), height, width),
                data,
            )
        except (AttributeError, TypeError, ValueError) as error:
            raise InputError(
                f"{files.label_of(CONFIG)} is not a config as timm saves one: {error}."
            ) from None

    def preprocessor(self) -> dict[str, Any]:
        """Return timm's transform for evaluation as the settings of one of transformers' image processors."""
        (channels, height, width), data = self.input_size, self.data
        mode, interpolation = data["crop_mode"], data["interpolation"]
        if (
            not (mode == "squash" or (mode == "center" and height == width))
            or interpolation not in _RESAMPLING
        ):
            raise InputError(
                f"{self.label} asks for a {mode!r} crop to {height}x{width} with {interpolation!r} "
                "interpolation, which no image processor's config can say. Export the graph alone, with "
                "-o NAME.onnx, and prepare its images with timm."
            )
        tall, wide = (math.floor(side / data["crop_pct"]) for side in (height, width))
        return {
            "image_processor_type": "BitImageProcessor",
            "do_convert_rgb": channels == 3,
            "do_resize": True,
            "size": {"height": tall, "width": wide} if mode == "squash" else {"shortest_edge": tall},
            "resample": _RESAMPLING.index(interpolation),
            "do_center_crop": True,
            "crop_size": {"height": height, "width": width},
            "do_rescale": True,
            "rescale_factor": 1 / 255,
            "do_normalize": True,
            "image_mean": list(data["mean"]),
            "image_std": list(data["std"]),
        }
