"""The formats, and what each can hold. Other code asks these facts, and never compares a format's name."""

from dataclasses import dataclass

from weightsmith.core.dtypes import DTYPES, DType
from weightsmith.core.errors import UsageError

INDEX_SUFFIX = ".index.json"


@dataclass(frozen=True)
class Format:
    name: str  # also that of its module
    suffixes: tuple[str, ...]
    is_flat: bool = False  # it holds named tensors and nothing else
    has_graph: bool = False  # which may name files of external data
    # What follows is of the files that Weightsmith writes.
    writable: bool = False
    needs_config: bool = False  # not from tensors alone, but from a model with its config and tokenizer
    has_ties: bool = False
    has_metadata: bool = False
    has_shards: bool = False
    only_float: DType | None = None  # the type that it holds all floats in, with no wider integers either

    def __str__(self) -> str:
        return self.name

    @property
    def suffix(self) -> str:
        return next(iter(self.suffixes), f".{self.name}")

    @property
    def holds_int32(self) -> bool:
        return self.writable and self.only_float is None


SAFETENSORS = Format(
    "safetensors", (".safetensors",), is_flat=True, writable=True, has_metadata=True, has_shards=True
)
GGUF = Format("gguf", (".gguf",), needs_config=True)
NPY = Format("npy", (".npy",), is_flat=True)
NPZ = Format("npz", (".npz",), is_flat=True, writable=True)
PYTORCH = Format("pytorch", (".pt", ".pth", ".bin", ".ckpt"), writable=True, has_ties=True)
DISTRIBUTED = Format("distributed", (".distcp",))
CPM = Format("cpm", (), is_flat=True, writable=True, only_float=DTYPES["float16"])
ONNX = Format("onnx", (".onnx",), has_graph=True)

# Tried in this order: those with no magic number come last.
FORMATS = (DISTRIBUTED, SAFETENSORS, GGUF, NPY, NPZ, PYTORCH, CPM, ONNX)
WRITABLE = {format.name: format for format in FORMATS if format.writable or format.needs_config}
WEIGHT_SUFFIXES = tuple(suffix for format in FORMATS for suffix in format.suffixes)
AMBIGUOUS_SUFFIXES = (".bin", ".ckpt")  # many files that are not weights share these
SURE_SUFFIXES = tuple(suffix for suffix in WEIGHT_SUFFIXES if suffix not in AMBIGUOUS_SUFFIXES)


def format_named(name: str) -> Format:
    """Return the writable format that a user means by `name`."""
    key = name.lower().removeprefix(".")
    if key in ("pt", "torch"):
        return PYTORCH
    if key not in WRITABLE:
        raise UsageError(f"Cannot write the format {name!r}. Choose one of: {', '.join(WRITABLE)}.")
    return WRITABLE[key]


def format_by_suffix(name: str) -> Format | None:
    return next((format for format in FORMATS if name.lower().endswith(format.suffixes)), None)
