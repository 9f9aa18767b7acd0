"""All that touches ggml's own structures, which llama-cpp-python does not describe."""

import re
import struct
from ctypes import Structure, c_bool, c_char_p, c_int, c_int32, c_int64, c_size_t, c_void_p
from dataclasses import dataclass, replace
from typing import Any

import llama_cpp
import numpy as np
from llama_cpp._ctypes_extensions import load_shared_library

from weightsmith.core.dtypes import DTYPES, Array
from weightsmith.core.errors import MissingExtraError

_DTYPES = {0: DTYPES["float32"], 1: DTYPES["float16"], 26: DTYPES["int32"], 30: DTYPES["bfloat16"]}
_IS_COMPUTED = 16  # a graph also holds the branches that it does not take
_COPY = re.compile(r"[^#]*#|#\d+$")  # around the name of a weight that was copied to another device


class _Tensor(Structure):
    _fields_ = (
        ("type", c_int),
        ("buffer", c_void_p),
        ("ne", c_int64 * 4),
        ("nb", c_size_t * 4),
        ("op", c_int),
        ("op_params", c_int32 * 16),
        ("flags", c_int32),
        ("src", c_void_p * 3),  # and more, which are not read
    )


class _Arena(Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


_library = load_shared_library("ggml-base", llama_cpp.llama_cpp._base_path)


def _function(name: str, result: Any, *arguments: Any) -> Any:
    function = _library[f"ggml_{name}"]
    function.restype, function.argtypes = result, arguments
    return function


_name_of, _size_of = _function("get_name", c_char_p, c_void_p), _function("nbytes", c_size_t, c_void_p)
_operator_name = _function("op_name", c_char_p, c_int)
_get, _set = (
    _function(f"backend_tensor_{way}", None, c_void_p, c_void_p, c_size_t, c_size_t) for way in ("get", "set")
)


def _checked_operators() -> list[int]:
    """Return the numbers of GET_ROWS, MUL_MAT and MUL_MAT_ID, from nodes that must read as they were made."""
    arena = _function("init", c_void_p, _Arena)(_Arena(1 << 20, None, True))
    new = _function("new_tensor_3d", c_void_p, c_void_p, c_int, c_int64, c_int64, c_int64)
    table, stack, inputs = new(arena, 1, 5, 7, 1), new(arena, 1, 5, 7, 4), new(arena, 0, 5, 1, 3)
    made = {
        "get_rows": ((table, new(arena, 26, 3, 1, 1)), [5, 3, 1, 1]),
        "mul_mat": ((table, inputs), [7, 1, 3, 1]),
        "mul_mat_id": ((stack, inputs, new(arena, 26, 2, 3, 1)), [7, 2, 3, 1]),
    }
    graph, operators = _function("new_graph", c_void_p, c_void_p)(arena), list[int]()
    for name, (sources, shape) in made.items():
        address = _function(name, c_void_p, c_void_p, *[c_void_p] * len(sources))(arena, *sources)
        _function("build_forward_expand", None, c_void_p, c_void_p)(graph, address)
        node = _Tensor.from_address(address)
        found = node.type, list(node.ne), node.nb[1], node.flags, tuple(node.src[: len(sources)])
        if found != (0, shape, 4 * shape[0], _IS_COMPUTED, sources) or node.op in (0, *operators):
            raise MissingExtraError(
                f"llama-cpp-python {llama_cpp.__version__} lays out its tensors in a way that this release "
                "does not know. Upgrade Weightsmith, or run: pip install llama-cpp-python==0.3.38"
            )
        operators.append(node.op)
    _function("free", None, c_void_p)(arena)
    return operators


_LOOKUP, _PRODUCT, _ROUTED = _checked_operators()


@dataclass(frozen=True)
class Node:
    """A product by a weight, or a lookup in one. It lasts for one callback. Its arrays have four axes."""

    address: int
    weight: str
    is_lookup: bool
    sources: tuple[int, ...]  # the addresses of its inputs and, for experts, of their numbers
    gain: float | None = None  # if this is a later sum, what the product is multiplied by in it

    @staticmethod
    def at(address: int) -> "Node | None":
        node = _Tensor.from_address(address)
        if node.op not in (_LOOKUP, _PRODUCT, _ROUTED) or not node.flags & _IS_COMPUTED or 0 in node.ne:
            return None
        name = _name_of(node.src[0]).decode(errors="replace")
        weight = _COPY.sub("", name) if "#" in name else name
        return Node(address, weight, node.op == _LOOKUP, tuple(node.src[1 : 2 + (node.op == _ROUTED)]))

    @staticmethod
    def sum_at(address: int) -> "Node | None":
        """Return a sum of two like arrays, of which one is a product, perhaps with a bias and a factor."""
        if not _is_sum(total := _Tensor.from_address(address)) or not total.flags & _IS_COMPUTED:
            return None
        for source in total.src[:2]:
            term, gain = _Tensor.from_address(source), 1.0
            while _operator_name(term.op) in (b"ADD", b"SCALE", b"RESHAPE") and not _is_sum(term):
                gain *= (
                    struct.unpack_from("f", term.op_params)[0] if _operator_name(term.op) == b"SCALE" else 1
                )
                term = _Tensor.from_address(source := term.src[0])
            if gain and (node := Node.at(source)) and not node.is_lookup:
                return replace(node, address=address, sources=(), gain=gain)
        return None

    @property
    def is_stack(self) -> bool:
        """Whether the weight is a matrix for each expert or head."""
        return (
            _Tensor.from_address(_Tensor.from_address(self.address).src[0]).ne[2] > 1 or len(self.sources) > 1
        )

    @property
    def input_size(self) -> int:
        return int(np.prod(_Tensor.from_address(self.sources[0]).ne))

    def inputs(self) -> Array:
        return np.ascontiguousarray(_read(self.sources[0]), np.float32)

    def rows(self) -> Array:
        """Return which row of a table each vector of the output is."""
        return _read(self.sources[0])[0, ...]

    def matrices(self, count: int) -> Array:
        """Return which of the weight's `count` matrices gave each vector: its expert, or its head."""
        if len(self.sources) > 1:
            return _read(self.sources[1])[0, ...]
        _, tokens, heads, texts = _Tensor.from_address(self.address).ne
        return np.broadcast_to(np.arange(heads)[:, None] * count // heads, (texts, heads, tokens))

    def output(self) -> Array:
        return _read(self.address)

    def replace_output(self, values: Array) -> None:
        values = np.ascontiguousarray(values, _DTYPES[_Tensor.from_address(self.address).type])
        _set(self.address, values.ctypes.data, 0, values.nbytes)


def _is_sum(tensor: _Tensor) -> bool:
    return _operator_name(tensor.op) == b"ADD" and [*_Tensor.from_address(tensor.src[1]).ne] == [*tensor.ne]


def _read(address: int) -> Array:
    """Return a copy, from whichever device holds the tensor."""
    tensor, data = _Tensor.from_address(address), np.empty(_size_of(address), np.uint8)
    _get(address, data.ctypes.data, 0, data.size)
    return np.ndarray(tensor.ne[::-1], _DTYPES[tensor.type], data, strides=tensor.nb[::-1])
