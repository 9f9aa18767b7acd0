"""The precisions that a layer can take, and how onnxruntime wants their blocks packed."""

from enum import Enum

from weightsmith.core.dtypes import DTYPES, Array
from weightsmith.quant.packing import pack_codes
from weightsmith.quant.schemes.integer import IntegerScheme
from weightsmith.quant.schemes.scheme import Quantized

BLOCK = 32
# Without VNNI, x86 adds two products of a uint8 and an int8 in 16 bits. 2 x 255 x 64 just fits.
_UNSATURATED = 64


class Precision(Enum):
    """How a layer is stored and run. The value is what a report calls it."""

    INT4 = "int4"
    INT8_BLOCKS = "int8 blocks"
    INT8 = "int8"
    INT8_WEIGHTS = "int8 weights"
    FLOAT = "float"

    @property
    def bits(self) -> int:
        return 32 if self is Precision.FLOAT else SCHEMES[self].code_bits

    @property
    def in_blocks(self) -> bool:
        return self in (Precision.INT4, Precision.INT8_BLOCKS)


SCHEMES = {
    Precision.INT4: IntegerScheme(-8, 7, group_size=BLOCK, scale_type=DTYPES["bfloat16"]),
    Precision.INT8_BLOCKS: IntegerScheme(-128, 127, group_size=BLOCK, scale_type=DTYPES["bfloat16"]),
    Precision.INT8: IntegerScheme(-_UNSATURATED, _UNSATURATED),
    Precision.INT8_WEIGHTS: IntegerScheme(-127, 127),
}


def scheme_of(precision: Precision, symmetric: bool) -> IntegerScheme:
    # The devices that want symmetric int8 sum in 32 bits, so their weights take the full range.
    return SCHEMES[Precision.INT8_WEIGHTS if symmetric and precision is Precision.INT8 else precision]


def pack_blocks(matrix: Quantized) -> Array:
    """Return uint8 [outputs, blocks, bytes], with the codes counted from the lowest."""
    scheme = matrix.scheme
    return pack_codes(scheme.code_words(scheme.in_groups(matrix.codes[0])), scheme.code_bits)
