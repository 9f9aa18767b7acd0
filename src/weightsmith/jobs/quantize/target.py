"""What the targets of `quantize` share: the options, a row of the table, and the core of a report."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Generic, TypeVar

from weightsmith.core.patterns import Filter, Patterns
from weightsmith.core.report import LossyReport
from weightsmith.evaluation.budget import Rule
from weightsmith.evaluation.outputs import Run
from weightsmith.quant.allocate import LayerChoice
from weightsmith.sources.inputs import Numbers
from weightsmith.sources.source import Source, open_source
from weightsmith.steps.shapes import Shapes
from weightsmith.storage.locations import Location

Report = TypeVar("Report", bound=LossyReport, covariant=True)


@dataclass(frozen=True, kw_only=True)
class Options:
    """The arguments of `quantize`, as they were given."""

    src: Location
    dst: Location | None = None
    scale: float | None = None
    integers: bool = False
    format: str | None = None
    precision: str | None = None
    group_size: int | None = None
    symmetric: bool = False
    npu: bool = False
    shape: Shapes | None = None
    inputs: Location | None = None
    image_size: Numbers | None = None
    image_mean: Numbers | None = None
    image_std: Numbers | None = None
    calibration: Location | None = None
    imatrix: Location | None = None
    no_calibration: bool = False
    refit: bool | None = None
    budget: str | Rule | None = None
    bits: float | None = None
    size: int | str | None = None
    fit: int | str | None = None
    context: int | None = None
    max_shard_size: int | str | None = None
    text: Location | None = None
    blend: bool | None = None
    device: str | None = None
    trust_remote_code: bool = False
    adapter: Location | None = None
    any_base: bool = False
    member: str | None = None
    include: Patterns | None = None
    exclude: Patterns | None = None
    also: Patterns | None = None
    force: bool = False
    threads: int | None = None

    def source(self) -> Source:
        return open_source(self.src, adapter=self.adapter, any_base=self.any_base)

    @property
    def read(self) -> list[Location | None]:
        """What a language model is calibrated from, which no output may replace."""
        return [self.text, self.calibration, self.imatrix]

    @property
    def names(self) -> Filter:
        return Filter.of(self.include, self.exclude, self.also)


@dataclass(frozen=True, kw_only=True)
class Target(Generic[Report]):
    """A kind of result. Its file imports a library that is slow to load, or optional, only in `write`."""

    name: str
    format: str | None = None  # by which --format asks for it
    hint: str  # how to ask for it
    options: Collection[str]  # that it takes. One that no target lists is taken by all.
    claims: Callable[[Options], bool]
    tag: Callable[[Options], str]  # that a result beside its source has in its name
    mirrored: Callable[[str, Options], str]  # a result's path in a batch, from that of its source
    write: Callable[[Options, str], Report]  # given the tag


@dataclass(frozen=True, kw_only=True)
class LayersReport(LossyReport):
    """The report of a target that chooses a precision for each layer."""

    source: str
    output: str
    precision: str | None
    budget: str | None
    calibration: str | None  # the statistics file, or the text that they were gathered from
    uncalibrated: dict[str, str]  # why each of these was rounded without the statistics
    source_bytes: int
    output_bytes: int
    layers: list[LayerChoice]
    run: Run | None  # None if the model was not run
