"""A checkpoint's tensors under llama.cpp's names, and in its layouts."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from gguf import MODEL_TENSOR, TENSOR_NAMES

from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.dtypes import Array, as_float32, bits_of, is_float, name_of
from weightsmith.core.errors import InputError
from weightsmith.core.joined import JoinedTensor, split
from weightsmith.core.strided import StridedTensor, contiguous_strides, transpose
from weightsmith.core.tensor import ComputedTensor, Tensor, map_values
from weightsmith.core.units import plural, some_of
from weightsmith.formats.gguf.config import Config
from weightsmith.formats.gguf.families import HEAD, STACKS, Family, Part
from weightsmith.formats.gguf.settings import Sizes

# Older checkpoints hold these, though the model computes them from its config.
_BUFFER = re.compile(r".*\.(rotary_emb\.inv_freq|attn\.bias|attn\.masked_bias)")
_VISION = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\..*")
_ONLY_FLOAT32 = (MODEL_TENSOR.POS_EMBD, MODEL_TENSOR.FFN_GATE_INP)


@dataclass(frozen=True)
class Converted:
    """As llama.cpp wants it: a matrix is [outputs, inputs], and experts [experts, outputs, inputs]."""

    tensor: Tensor
    sources: tuple[str, ...]  # its names in the checkpoint: one, one for each expert, or none
    rows: Array | None  # row i is the source's output rows[i]; None if they are the same
    is_matrix: bool  # llama.cpp can run it quantised; vectors, routers and position tables stay float32
    is_transposed: bool = False  # the source is [inputs, outputs]


class TensorMapper:
    """Takes from a checkpoint each tensor that its family and config call for, and checks its shape."""

    def __init__(
        self, checkpoint: Checkpoint, family: Family, config: Config, sizes: Sizes, label: str
    ) -> None:
        self._checkpoint = checkpoint
        self._family = family
        self._config = config
        self._sizes = sizes
        self._label = label
        self._untaken = dict.fromkeys(checkpoint)
        # What comes before the names depends on the class that saved the model.
        first = f"{family.blocks_name}.0.{family.block[0].module}.weight"
        self._prefix = next((n.removesuffix(first) for n in checkpoint if f".{n}".endswith(f".{first}")), "")

    def tensors(self) -> dict[str, Converted]:
        """By their GGUF names, in the order in which the model uses them."""
        embedding, head = self._embedding_and_head()
        tensors = {_name(self._family.ends[0]): embedding}
        for block in range(self._sizes.blocks):
            prefix = f"{self._prefix}{self._family.blocks_name}.{block}."
            for part in self._family.block:
                tensors.update(self._module(part, prefix, block))
        for part in self._family.ends[1:]:
            tensors.update(self._module(part, self._prefix))
        return tensors | ({_name(HEAD): head} if head else {})

    def left_out(self, notes: list[str]) -> list[str]:
        """What `tensors` did not take. Raises if the language model may need any of it."""
        if unknown := [n for n in self._untaken if not (_BUFFER.fullmatch(n) or _VISION.fullmatch(n))]:
            raise InputError(
                f"{self._label} has {plural(len(unknown), 'tensor')} with no place in llama.cpp's "
                f"{self._family.architecture}, as its config describes it: {some_of(unknown, 4)}. "
                "If the model runs without them, leave them out with convert --exclude."
            )
        if any(map(_VISION.fullmatch, self._untaken)):
            notes.append("Only the language model was written. The file takes text, and no images.")
        return list(self._untaken)

    def _embedding_and_head(self) -> tuple[Converted, Converted | None]:
        """With no head in the file, llama.cpp uses the embedding."""
        part = self._family.ends[0]
        own = f"{self._prefix}{part.module}.weight"
        heads = [f"{prefix}{HEAD.module}.weight" for prefix in ("", "language_model.")]
        head = next((name for name in heads if name in self._checkpoint), heads[0])
        if not self._config.get("tie_word_embeddings"):
            return self._weight(part, own), self._weight(HEAD, head)
        names = [name for name in (own, head) if name in self._checkpoint] or [own]
        embedding, *copies = (self._weight(part, name) for name in names)
        if len({self._checkpoint.aliases.get(name, name) for name in names}) > 1:
            problem = (
                f"{self._label}: its config ties {head!r} to {own!r}, but their values differ. "
                "If the model was trained so, set tie_word_embeddings to false."
            )
            embedding = replace(embedding, tensor=_equal_to(embedding.tensor, copies[0].tensor, problem))
        return embedding, None

    def _module(self, part: Part, prefix: str, block: int | None = None) -> Iterator[tuple[str, Converted]]:
        source = f"{prefix}{part.module}"
        if part.target in STACKS and prefix + STACKS[part.target][0] in self._checkpoint:
            yield _name(part, block), self._band_of_stack(part, prefix)
        elif len(part.axes) == 3:
            yield _name(part, block), self._stacked(part, f"{source}.weight")
        else:
            yield _name(part, block), self._weight(part, f"{source}.weight")
        if self._config.get(part.bias) if isinstance(part.bias, str) else part.bias:
            bias = replace(part, axes=part.axes[:1], is_transposed=False)
            yield _name(part, block, "bias"), self._weight(bias, f"{source}.bias")

    def _weight(self, part: Part, name: str) -> Converted:
        shape = self._shape(part)
        tensor = (
            transpose(self._take(name, shape[::-1]), (1, 0))
            if part.is_transposed
            else self._take(name, shape)
        )
        rows = None
        if part.is_interleaved:
            tensor, rows = _interleaved(tensor, self._sizes.head_size)
        if (offset := self._family.norm_offset) and tensor.ndim == 1:
            tensor = map_values(tensor, lambda values: as_float32(values) + offset, np.dtype(np.float32))
        return Converted(tensor, (name,), rows, _is_matrix(part), part.is_transposed)

    def _stacked(self, part: Part, pattern: str) -> Converted:
        experts, *shape = self._shape(part)
        names = tuple(pattern.format(expert) for expert in range(experts))
        matrices = [self._take(name, tuple(shape)) for name in names]
        if len({matrix.dtype for matrix in matrices}) > 1:
            matrices = [map_values(matrix, as_float32, np.dtype(np.float32)) for matrix in matrices]
        return Converted(_reshaped(JoinedTensor(matrices, 0), (experts, *shape)), names, None, True)

    def _band_of_stack(self, part: Part, prefix: str) -> Converted:
        name, band, bands = STACKS[part.target]
        experts, height, *rest = self._shape(part)
        stack = self._take(prefix + name, (experts, bands * height, *rest))
        rows = np.arange(band * height, (band + 1) * height) if bands > 1 else None
        return Converted(split(stack, [height] * bands, 1)[band], (prefix + name,), rows, _is_matrix(part))

    def _shape(self, part: Part) -> tuple[int, ...]:
        return tuple(getattr(self._sizes, axis) for axis in part.axes)

    def _take(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self._checkpoint:
            raise InputError(
                f"{self._label} has no tensor {name!r}, which its config calls for. "
                "GGUF needs the whole model, under transformers' names, with any adapter merged."
            )
        tensor = self._checkpoint[name]
        if not is_float(tensor.dtype) or bits_of(tensor.dtype) < 16:
            raise InputError(
                f"{self._label}: {name!r} is {name_of(tensor.dtype)}. Start from the model's float weights."
            )
        if tensor.shape != shape:
            raise InputError(
                f"{self._label}: {name!r} has the shape {list(tensor.shape)}, but its config calls for "
                f"{list(shape)}. Give the config that belongs to these weights."
            )
        self._untaken.pop(name, None)
        return tensor


def _name(part: Part, block: int | None = None, kind: str = "weight") -> str:
    return f"{TENSOR_NAMES[part.target].format(bid=block)}.{kind}"


def _is_matrix(part: Part) -> bool:
    return len(part.axes) > 1 and part.target not in _ONLY_FLOAT32


def _reshaped(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    return StridedTensor(tensor, 0, shape, contiguous_strides(shape))


def _interleaved(tensor: Tensor, head_size: int) -> tuple[Tensor, Array]:
    """Each head's first half of rows alternates with its second. Also returns where each row came from."""
    count = tensor.shape[0]
    halves = (count // head_size, 2, head_size // 2)
    pairs = transpose(_reshaped(tensor, (*halves, tensor.size // count)), (0, 2, 1, 3))
    return _reshaped(pairs, tensor.shape), np.arange(count).reshape(halves).swapaxes(1, 2).reshape(-1)


def _equal_to(tensor: Tensor, copy: Tensor, problem: str) -> Tensor:
    """`tensor`, but reading it raises where `copy` differs."""

    def read(start: int, stop: int) -> Array:
        values = tensor.read(start, stop)
        if not np.array_equal(as_float32(values), as_float32(copy.read(start, stop)), equal_nan=True):
            raise InputError(problem)
        return values

    return ComputedTensor(tensor.dtype, tensor.shape, read)
