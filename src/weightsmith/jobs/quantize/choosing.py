"""Which tensors a scale applies to. Quantising, packing and surveying must agree on that."""

from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.dtypes import DTYPES, bits_of, is_float
from weightsmith.core.patterns import Patterns
from weightsmith.core.tensor import Role, Tensor, Usage
from weightsmith.formats.model import Model
from weightsmith.shrink.roles import role_of
from weightsmith.shrink.selection import Selection, select_weights


def choose_tensors(
    model: Model,
    include: Patterns | None = None,
    exclude: Patterns | None = None,
    also: Patterns | None = None,
) -> Selection:
    """Every floating-point tensor but optimiser state, biases and statistics included: the user set the step.

    In ONNX only weights are chosen, as its other floats steer operators, like the scales of a Resize.
    """
    checkpoint = model.checkpoint
    if model.format != "onnx":
        tensors = {
            name: tensor if _is_protected(name, tensor) else tensor.with_usage(Usage(Role.WEIGHT))
            for name, tensor in checkpoint.items()
        }
        checkpoint = Checkpoint(tensors, aliases=checkpoint.aliases)
    return select_weights(checkpoint, model.fixed, include=include, exclude=exclude, also=also)


def _is_protected(name: str, tensor: Tensor) -> bool:
    dtype = tensor.dtype
    is_code = not is_float(dtype) or bits_of(dtype) < 8 or dtype == DTYPES["float8_e8m0fnu"]
    return is_code or role_of(name, tensor) is Role.OPTIMIZER
