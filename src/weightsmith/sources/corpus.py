"""The text that a language model is run on."""

from dataclasses import dataclass, replace

from weightsmith.storage.locations import Location, label_of

JUDGED_TOKENS = 4096
_HELD_OUT_FROM = 0.9


@dataclass(frozen=True)
class Corpus:
    """A part of a `file`, or else the model's own samples, or with `blend`, as much of each."""

    file: Location | None = None
    blend: bool | None = None
    tokens: int | None = None
    span: tuple[float, float] = (0.0, 1.0)  # of the file's bytes
    seed: int = 0  # of the samples

    def split(self) -> tuple["Corpus", "Corpus"]:
        """One to calibrate on, and one to judge by that shares nothing with it."""
        held_out = Corpus(self.file, span=(_HELD_OUT_FROM, 1.0), seed=self.seed + 1)
        return replace(self, span=(0.0, _HELD_OUT_FROM)), held_out

    def __str__(self) -> str:
        if self.file is None:
            return "the model's own samples"
        start, stop = self.span
        part = "" if stop - start == 1 else f"the {'last' if start else 'first'} {stop - start:.0%} of "
        return part + label_of(self.file) + (", and the model's own samples" if self.blend else "")
