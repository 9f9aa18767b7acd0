"""Export to ONNX, checked in onnxruntime against torch. Needs the `torch` and `onnx` extras."""

from weightsmith.core.extras import require_extra

require_extra("onnx", "Exporting")

from weightsmith.torch.export.entry import export_onnx  # noqa: E402
from weightsmith.torch.export.operators import custom_operator  # noqa: E402

__all__ = ["custom_operator", "export_onnx"]
