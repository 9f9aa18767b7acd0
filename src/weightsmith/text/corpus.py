"""The text that a language model is run on."""

from dataclasses import dataclass, replace

from weightsmith.core.notes import note
from weightsmith.storage.locations import Location, label_of
from weightsmith.text.file import WHOLE, Span

_HELD_OUT_FROM = 0.9


@dataclass(frozen=True)
class Corpus:
    """A part of a `file`, the model's own samples, or a blend of both.

    With `blend` None, calibration blends if the model can write, and evaluation if the text is too short.
    """

    file: Location | None = None
    blend: bool | None = None
    tokens: int | None = None
    span: Span = WHOLE

    def split(self) -> tuple["Corpus", "Corpus"]:
        """Return a part to calibrate on, and a part to evaluate on that shares nothing with it."""
        return replace(self, span=(0.0, _HELD_OUT_FROM)), Corpus(self.file, span=(_HELD_OUT_FROM, 1.0))

    def note_shortfall(self, used: "Corpus") -> None:
        if str(self) != str(used):
            note(f"There is too little new text in {self}, so the outputs were compared on {used}.")

    def __str__(self) -> str:
        if self.file is None:
            return "the model's own samples"
        start, stop = self.span
        part = "" if self.span == WHOLE else f"the {'last' if start else 'first'} {stop - start:.0%} of "
        return part + label_of(self.file) + (", and the model's own samples" if self.blend else "")
