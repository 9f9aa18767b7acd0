"""Telling an ONNX model, which has no magic number, from other protobufs and from noise."""

from weightsmith.core.blob import Blob
from weightsmith.core.errors import InputError
from weightsmith.formats.onnx.schema import ModelField
from weightsmith.formats.onnx.wire import DELIMITED, VARINT, Field, Wire

_KINDS = {
    int(field): VARINT if field in (ModelField.IR_VERSION, ModelField.MODEL_VERSION) else DELIMITED
    for field in ModelField
}
_GRAPH_TAGS = frozenset(bytes([number << 3 | DELIMITED]) for number in (1, 2, 5, 10, 11, 12, 13, 14, 15))
_MAX_IR_VERSION = 63  # a new one comes about twice a year
_MOST_FIELDS = 64


def recognises(head: bytes, blob: Blob) -> bool:
    """Return whether the fields are a model's, up to an IR version and a graph or to the file's end."""
    wire = Wire(blob)
    seen: set[int] = set()
    position = 0
    for _ in range(_MOST_FIELDS):
        try:
            field = wire.field_at(position)
        except InputError:
            # Only a file that ends within a field's tag and length gets the benefit of the doubt.
            return blob.size - position <= 5 and {ModelField.IR_VERSION, ModelField.PRODUCER_NAME} <= seen
        if not _is_plausible(field, blob):
            return False
        seen.add(field.number)
        if ModelField.GRAPH in seen and seen & {ModelField.IR_VERSION, ModelField.OPSET_IMPORT}:
            return True
        position = field.stop
    return False


def _is_plausible(field: Field, blob: Blob) -> bool:
    if _KINDS.get(field.number) != field.kind:
        return False
    start = blob.read(field.start, min(field.size, blob.size - field.start, 16))
    match field.number:
        case ModelField.IR_VERSION:
            return 0 < field.value <= _MAX_IR_VERSION
        case ModelField.PRODUCER_NAME:
            return field.size < 1024 and all(byte >= ord(" ") for byte in start)
        case ModelField.GRAPH:
            return not start or start[:1] in _GRAPH_TAGS
    return True
