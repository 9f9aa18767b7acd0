"""ONNX graphs: surgery, cost and running. Needs the `onnx` extra."""
