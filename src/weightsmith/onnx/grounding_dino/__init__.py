"""Using an exported GroundingDINO without torch: an image and a caption in, labelled boxes out."""

from weightsmith.onnx.grounding_dino.captions import text_inputs
from weightsmith.onnx.grounding_dino.queries import Detection, Query, prepare

__all__ = ["Detection", "Query", "prepare", "text_inputs"]
