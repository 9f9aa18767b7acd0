"""What a conversion reports of the adapter that it merged."""

from dataclasses import dataclass

from weightsmith.core.notes import note
from weightsmith.core.units import format_share
from weightsmith.formats.adapters.settings import AdapterFacts
from weightsmith.formats.adapters.update import Survival
from weightsmith.sources.derived import DerivedModel

_ENOUGH = 0.99


@dataclass(frozen=True, kw_only=True)
class MergedTensor(Survival):
    name: str


@dataclass(frozen=True, kw_only=True)
class MergeReport(Survival):
    source: str
    adapter: AdapterFacts
    tensors: list[MergedTensor]  # that got an update, the worst first
    replaced: list[str]  # whole, or in some rows

    @staticmethod
    def of_model(model: DerivedModel) -> "MergeReport | None":
        """Report on the model's adapter, if any. Its tensors must have been written first."""
        if not model.adapter or not model.merged:
            return None
        written = [each for each in model.merged.updated if each.tallies.any()]
        tensors = [MergedTensor(name=each.name, **vars(Survival.of([each]))) for each in written]
        survival = Survival.of(written)
        if survival.survived < _ENOUGH:
            note(
                f"Rounding lost {format_share(1 - survival.survived)} of the adapter's update, so the result "
                "will not behave quite as the adapter did. --dtype float32 keeps it, and "
                "`quantize --adapter` starts from that."
            )
        return MergeReport(
            source=model.adapter.label,
            adapter=model.adapter.settings.facts,
            tensors=sorted(tensors, key=lambda each: each.survived),
            replaced=model.merged.replaced,
            **vars(survival),
        )
