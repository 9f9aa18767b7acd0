"""A checkpoint's tensors under llama.cpp's names, and in its layouts."""

from gguf import MODEL_TENSOR, TENSOR_NAMES

from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.dtypes import bits_of, is_float, name_of
from weightsmith.core.errors import InputError
from weightsmith.core.joined import stack
from weightsmith.core.tensor import Tensor, same_values
from weightsmith.core.units import plural, some_of
from weightsmith.formats.gguf.family import Family
from weightsmith.formats.gguf.parts import Converted, Part
from weightsmith.formats.modules import TOWER

# llama.cpp runs these in no other type.
_ONLY_FLOAT32 = (
    MODEL_TENSOR.POS_EMBD,
    MODEL_TENSOR.FFN_GATE_INP,
    MODEL_TENSOR.FFN_GATE_INP_SHEXP,
    MODEL_TENSOR.SSM_CONV1D,
)
_HEADS = ("lm_head.weight", "language_model.lm_head.weight")


class TensorMapper:
    """Takes from a checkpoint each tensor that its family calls for, and checks its shape."""

    def __init__(self, checkpoint: Checkpoint, family: Family, label: str) -> None:
        self._checkpoint = checkpoint
        self._family = family
        self._label = label
        self._untaken = dict.fromkeys(checkpoint)
        # What comes before the names depends on the class that saved the model.
        first = f"{family.blocks_name}.0.{next(family.block(0)).source}"
        own = (name for name in checkpoint if not TOWER.match(name) and "mtp." not in name)
        self._prefix = next((n.removesuffix(first) for n in own if f".{n}".endswith(f".{first}")), "")

    def tensors(self, *, needs_head: bool) -> dict[str, Converted]:
        """Return the tensors by their GGUF names, in the order in which the model uses them."""
        family = self._family
        embedding, head = self._embedding_and_head(needs_head)
        tensors = {"token_embd.weight": embedding}
        for block in range(family.blocks):
            prefix = f"{self._prefix}{family.blocks_name}.{block}."
            tensors |= {gguf_name(part, block): self._convert(part, prefix) for part in family.block(block)}
        tensors |= {gguf_name(part, family.blocks): self._convert(part, "") for part in family.predictor()}
        tensors |= {gguf_name(part): self._convert(part, self._prefix) for part in family.outside_blocks()}
        return tensors | ({"output.weight": head} if head else {})

    def left_out(self) -> list[str]:
        """Return the names that `tensors` did not take. Raises if the language model may need any."""
        family = self._family
        vision = set(filter(TOWER.match, self._untaken))
        buffers = tuple(f".{name}" for name in family.buffers)
        if unknown := [name for name in self._untaken if name not in vision and not name.endswith(buffers)]:
            raise InputError(
                f"{self._label} has {plural(len(unknown), 'tensor')} with no place in a "
                f"{family.architecture} model, as its config describes it: {some_of(unknown, 4)}. "
                "If the model runs without them, leave them out with convert --exclude."
            )
        return list(self._untaken)

    def _embedding_and_head(self, needs_head: bool) -> tuple[Converted, Converted | None]:
        """Return no head if it is tied, since llama.cpp then uses the embedding."""

        def table(name: str) -> Converted:
            return Converted(self._take(name, (family.vocabulary, family.width)), (name,), is_matrix=True)

        family = self._family
        own = f"{self._prefix}{family.embedding_name}.weight"
        head = next((name for name in _HEADS if name in self._checkpoint), _HEADS[0])
        is_tied = family.config.get("tie_word_embeddings") or not needs_head
        names = [name for name in (own, head) if name in self._checkpoint or not is_tied] or [own]
        embedding, *others = map(table, names)
        # transformers keeps a head that differs, whatever the config says.
        if (is_tied or not family.has_head) and all(same_values(embedding.tensor, t.tensor) for t in others):
            return embedding, None
        if not family.has_head:
            raise InputError(
                f"{self._label}: the head differs from the embedding, through training or an adapter, and "
                f"llama.cpp's {family.architecture} has one table for both. Write a folder instead."
            )
        return embedding, others[0]

    def _convert(self, part: Part, prefix: str) -> Converted:
        if part.otherwise and prefix + part.source not in self._checkpoint:
            return self._convert(part.otherwise, prefix)
        names = tuple(prefix + part.source.format(expert) for expert in range(part.experts or 1))
        tensors = [self._take(name, part.shape) for name in names]
        tensor = stack(tensors) if part.experts else tensors[0]
        converted = Converted(tensor, names, is_matrix=tensor.ndim > 1 and part.target not in _ONLY_FLOAT32)
        return part.transform(converted) if part.transform else converted

    def _take(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self._checkpoint:
            raise InputError(
                f"{self._label} has no tensor {name!r}, which its config calls for. "
                f"{self._family.config.goal} needs the whole model, under transformers' names, with any "
                "adapter merged."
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


def gguf_name(part: Part, block: int | None = None) -> str:
    return TENSOR_NAMES[part.target].format(bid=block) + part.suffix
