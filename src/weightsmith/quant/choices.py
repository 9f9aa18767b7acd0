"""What a container lets the quantiser choose among, and the room that the choices share."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Self

from weightsmith.core.errors import InputError
from weightsmith.core.units import format_bytes
from weightsmith.quant.allocate import Candidates, least_loss_within
from weightsmith.quant.model import MatrixSet
from weightsmith.quant.schemes.scheme import Scheme

# On people's text, a block's errors cost more than on the model's own samples, and the vocabulary's do not.
_VOCABULARY_SHARE = 0.5
LEFT_OUT = "left out"
UNMEASURED = "it never ran, or had no effect"


@dataclass(frozen=True, kw_only=True)
class Choices:
    """Its bits are for each weight of the whole model, with the tensors that are kept."""

    sets: dict[str, MatrixSet]
    reasons: dict[str, str]  # why a matrix may not be as was asked
    weights: int
    kept_bytes: int
    vocabulary: Collection[str] = ()  # the sets that have a row for each token

    def sparing(self, unmeasured: Iterable[str]) -> Self:
        """Mark the sets that no data reached, though it reached the others."""
        marked = {name: replace(self.sets[name], is_unmeasured=True) for name in unmeasured}
        return replace(
            self, sets=self.sets | marked, reasons=self.reasons | dict.fromkeys(marked, UNMEASURED)
        )

    def within(self, wider: "Choices") -> Self:
        """Return these choices for the very matrices of `wider` ones, so that one quantiser serves both."""
        sets = {name: replace(each, matrices=wider.sets[name].matrices) for name, each in self.sets.items()}
        return replace(self, sets=sets)

    def bits_of(self, schemes: Mapping[str, Scheme]) -> float:
        rounded = sum(self.sets[name].size * each.bits for name, each in schemes.items())
        return (8 * self.kept_bytes + rounded) / self.weights

    def extent(self) -> tuple[float, float]:
        """Return the fewest and the most bits that the model can take."""
        fewest, most = (
            self.bits_of({name: each.schemes[end] for name, each in self.sets.items()}) for end in (0, -1)
        )
        return fewest, most

    def reachable(self, bits: float | None, overhead: int = 0, cause: str = "") -> float:
        """Return the bits that were asked for, or else the most. Raises if they are too few."""
        fewest, most = self.extent()
        if bits is not None and bits < fewest:
            left_out = " The matrices that are left out count too." * (LEFT_OUT in self.reasons.values())
            raise InputError(
                f"--bits {bits:g} cannot be reached. The smallest result has --bits "
                f"{math.ceil(fewest * 100) / 100:g}, and takes "
                f"{format_bytes(fewest * self.weights / 8 + overhead)}.{cause}{left_out}"
            )
        return most if bits is None else bits

    def choose(self, candidates: Mapping[str, Candidates[Scheme]], bits: float) -> dict[str, Scheme]:
        """Return the schemes of least loss in so many bits."""
        return least_loss_within(self._weighed(candidates), self._room(bits))

    def _weighed(self, candidates: Mapping[str, Candidates[Scheme]]) -> dict[str, Candidates[Scheme]]:
        """Return those that are allowed here, as they may have been estimated for several sizes."""
        allowed = {
            name: replace(each, options=[x for x in each.options if x.choice in self.sets[name].schemes])
            for name, each in candidates.items()
        }
        return allowed | {x: allowed[x].scaled(_VOCABULARY_SHARE) for x in self.vocabulary if x in allowed}

    def _room(self, bits: float) -> int:
        return round(bits * self.weights) - 8 * self.kept_bytes
