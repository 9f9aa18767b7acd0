"""What a tensor alone seems to be for, by naming conventions, rank and dtype where its format cannot tell."""

import re

import numpy as np

from weightsmith.core.dtypes import DTYPES, bits_of, is_float
from weightsmith.core.tensor import Role, Tensor

WEIGHT_ROLES = frozenset({Role.WEIGHT, Role.EMBEDDING})

# These match any part of a name.
_OPTIMIZER = re.compile(
    r"(\w+_)?optim(i[sz]ers?)?(_\w+|\d+)?|opt_state(_dict)?|param_groups|(max_)?exp_(avg|inf)\w*"
    r"|momentum(_buffer)?|square_avg|grad_avg|acc_delta|adam(_[mv1])?"
)
_OPTIMIZER_SLOT = re.compile(r"(^|\.)state\.\d+\.\w+$")  # as every torch optimiser lays out its state

# These match the last part.
_PARAMETER = re.compile(r"weights?|weight_orig|kernel|w")
_MASK = re.compile(r"(\w+_)?masks?|masked_bias|tril")
_BIAS = re.compile(r"(\w+_)?bias(es)?(_\w+)?")
_STATISTIC = re.compile(r"(running|moving)_\w+|gamma|beta|mean|var|variance|std|weight_g")
_QUANTIZER = re.compile(
    r"qweight|qzeros|(weight|input)_(scale|zero_point)\w*|scales|zeros|zero_point|absmax|scb"
)
_COUNTER = re.compile(r"(\w+_)?(steps?|counts?)")
_CONSTANT = re.compile(
    r"\w*inv_freq|(\w+_)?freqs(_\w+)?|_?(cos|sin)(_\w*cached?)?|\w*(rope|rotary)(_\w+)?|pe|\w*coords_table"
    r"|anchors?|anchor_grid|(mel_)?filters?|filterbank|fb|window|\w+_basis|a_log|ssm_a"
)

# These match the module that owns a plain parameter.
_NORM_LAYER = re.compile(r"\w*norm_?\d*|(ln|bn|gn)(_\w+|\d*)")
_EMBEDDING = re.compile(r"(\w+_)?(emb|embd|embeds?|embeddings?)|embed_(tokens|positions|in)|wte|wpe|shared")

# No layer of a real model is wider than this, so a longer vector is many tensors laid end to end.
_WIDEST_LAYER = 32_768
# A vector that belongs to no layer, or is named as an update, counts as flattened from this length on.
_SHORTEST_FLATTENED = 1024
_FLATTENED = re.compile(r"(^|[._])(grad|grads|gradients?|flat|flattened|updates?)\d*($|[._])")


def role_of(name: str, tensor: Tensor) -> Role:
    """Return the role that the format gave the tensor, or else the likeliest one."""
    if tensor.usage.role is not None:
        return tensor.usage.role
    parts = parts_of(name)
    path, leaf = ".".join(parts), parts[-1]
    # A plain parameter is told by its module's name, any other by its own.
    is_plain = is_parameter(parts)
    owner = parts[-2] if is_plain and len(parts) > 1 else leaf

    if any(map(_OPTIMIZER.fullmatch, parts)) or _OPTIMIZER_SLOT.search(path):
        return Role.OPTIMIZER
    if tensor.dtype == np.bool_ or _MASK.fullmatch(leaf):
        return Role.MASK
    if _is_quantized(leaf, is_plain, tensor):
        return Role.QUANTIZED
    if not is_float(tensor.dtype) or _CONSTANT.fullmatch(leaf):
        return Role.CONSTANT
    if is_bias(parts) or owner.endswith("_bias"):
        return Role.BIAS
    if _STATISTIC.fullmatch(leaf) or _NORM_LAYER.fullmatch(owner):
        return Role.NORMALIZATION
    if rank_of(tensor) <= 1 and not (is_plain and tensor.ndim > 1):
        return _role_of_vector(path, tensor.size)
    return Role.EMBEDDING if tensor.ndim <= 3 and _EMBEDDING.fullmatch(owner) else Role.WEIGHT


def parts_of(name: str) -> tuple[str, ...]:
    """Return the modules in a name and then its leaf, in lower case, however the framework joins them."""
    return tuple(name.lower().replace("/", ".").removesuffix(":0").split("."))


def is_parameter(parts: tuple[str, ...]) -> bool:
    """Return whether the name is that of a module's plain weight."""
    return _PARAMETER.fullmatch(parts[-1]) is not None


def is_bias(parts: tuple[str, ...]) -> bool:
    return _BIAS.fullmatch(parts[-1]) is not None


def is_counter(name: str, tensor: Tensor) -> bool:
    return tensor.size == 1 or _COUNTER.fullmatch(parts_of(name)[-1]) is not None


def rank_of(tensor: Tensor) -> int:
    """Return the number of axes that are longer than one."""
    return sum(n > 1 for n in tensor.shape)


def _is_quantized(leaf: str, is_plain: bool, tensor: Tensor) -> bool:
    """Return whether the tensor holds a quantised weight's codes, or the scales that go with them."""
    if _QUANTIZER.fullmatch(leaf) or tensor.dtype == DTYPES["float8_e8m0fnu"]:
        return True
    if is_float(tensor.dtype):
        return bits_of(tensor.dtype) < 8
    return is_plain and tensor.ndim > 1 and tensor.dtype.kind != "c"


def _role_of_vector(path: str, size: int) -> Role:
    if size > _WIDEST_LAYER:
        return Role.WEIGHT
    if path.rpartition(".")[2] in ("weight", "scale"):
        return Role.NORMALIZATION  # no other common layer has a vector as its weight
    if size >= _SHORTEST_FLATTENED and ("." not in path or _FLATTENED.search(path)):
        return Role.WEIGHT
    return Role.CONSTANT
