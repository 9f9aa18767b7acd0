"""Taking a caller's torch tensors, without importing torch for a caller who has none."""

import sys
from typing import Any


def is_torch(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def without_torch(name: str, value: Any) -> Any:
    """A torch tensor as a NumPy array, and anything else as it is."""
    if not is_torch(value):
        return value
    from weightsmith.torch.tensors import to_numpy

    return to_numpy(name, value)
