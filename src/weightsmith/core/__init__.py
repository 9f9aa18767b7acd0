"""The vocabulary of every other layer: tensors, checkpoints, dtypes, patterns, limits and errors."""
