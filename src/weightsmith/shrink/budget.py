"""`--budget`: how far a model's outputs may drift from the original's."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from weightsmith.core.errors import UsageError

_FORMS = "Give kl=0.02 for logits or probabilities, error=0.01 for other outputs, or both with a comma."


class Measured(Protocol):
    """The drift of one output. With neither figure, it could not be compared."""

    @property
    def kl(self) -> float | None: ...

    @property
    def relative_error(self) -> float | None: ...


@dataclass(frozen=True)
class Budget:
    """Limits that every output must keep to.

    `kl` bounds the mean KL divergence, in nats, of the outputs that are distributions. `error` bounds the
    relative error of those that `kl` does not cover.
    """

    kl: float | None = None
    error: float | None = None

    @staticmethod
    def parse(text: str) -> "Budget":
        limits: dict[str, float] = {}
        for part in str(text).split(","):
            measure, _, number = (word.strip() for word in part.lower().partition("="))
            try:
                limit = float(number)
            except ValueError:
                limit = math.nan
            if measure not in ("kl", "error") or measure in limits or math.isnan(limit):
                raise UsageError(f"--budget {text!r} is not a budget. {_FORMS}")
            if not 0 < limit < math.inf:
                raise UsageError(f"--budget {measure} must be finite and above zero, not {number}.")
            limits[measure] = limit
        return Budget(**limits)

    def spent(self, outputs: Iterable[Measured]) -> float:
        """The share of the budget that the worst output uses: 1 or less meets it.

        Relative error counts squared, so that the share follows the power of the noise for both measures.
        """
        shares = [share for output in outputs if (share := self._share(output)) is not None]
        if not shares:
            raise UsageError(
                "No output of the model is logits or probabilities, so there is no KL to bound. "
                "Bound the relative error instead, as in --budget error=0.01."
            )
        return max(math.inf if math.isnan(share) else share for share in shares)

    def is_met(self, outputs: Iterable[Measured]) -> bool:
        return self.spent(outputs) <= 1

    def __str__(self) -> str:
        return ",".join(f"{measure}={limit:g}" for measure, limit in vars(self).items() if limit is not None)

    def _share(self, output: Measured) -> float | None:
        if self.kl is not None and output.kl is not None:
            return output.kl / self.kl
        if output.relative_error is None:
            return math.inf
        if self.error is None:
            return None
        share = output.relative_error / self.error
        return share * share
