"""A model together with where it came from, which is what an engine needs to run it."""

from dataclasses import dataclass

from weightsmith.formats.model import Model
from weightsmith.sources.pretrained import Description, description_of
from weightsmith.sources.source import Source


@dataclass(frozen=True)
class LoadedModel:
    source: Source
    model: Model

    @property
    def description(self) -> Description | None:
        return description_of(self.source, self.model)
