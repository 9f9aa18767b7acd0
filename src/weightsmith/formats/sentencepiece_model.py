"""A SentencePiece model, such as Llama 2's tokenizer.model, as its own library reads it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from weightsmith.core.blob import Blob, BytesBlob
from weightsmith.core.limits import MAX_HEADER_BYTES, check_limit
from weightsmith.formats.onnx.wire import Field, Wire

if TYPE_CHECKING:
    from sentencepiece import SentencePieceProcessor

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = range(1, 6)  # the types of piece
_ALGORITHMS = {1: "Unigram", 2: "BPE", 3: "word", 4: "character"}
_PIECES, _TRAINER_SPEC, _TYPE = 1, 2, 3  # field numbers. A piece and the trainer's spec both have a type.


@dataclass(frozen=True)
class SentencePieceModel:
    processor: "SentencePieceProcessor"
    algorithm: str
    pieces: list[str]
    types: list[int]

    @staticmethod
    def read(blob: Blob) -> "SentencePieceModel | None":
        """Return None if the file is damaged or of another kind, as tiktoken's of the same name are."""
        from sentencepiece import SentencePieceProcessor

        check_limit(blob.size, MAX_HEADER_BYTES, "size", blob.label)
        data, processor = blob.read_bytes(), SentencePieceProcessor()
        try:
            processor.LoadFromSerializedProto(data)
            pieces = [processor.IdToPiece(id) for id in range(len(processor))]
        except (RuntimeError, ValueError):
            return None
        # The library tells neither the algorithm nor which pieces are user-defined.
        wire = Wire(BytesBlob(blob.label, data))

        def types_in(number: int) -> list[int]:
            return [type_of(field) for field in wire.fields(None) if field.number == number]

        def type_of(message: Field) -> int:
            return next((field.value for field in wire.fields(message) if field.number == _TYPE), 1)

        algorithm = _ALGORITHMS.get(next(iter(types_in(_TRAINER_SPEC)), 1), "unknown")
        return SentencePieceModel(processor, algorithm, pieces, types_in(_PIECES))
