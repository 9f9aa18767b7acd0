"""The survey job."""

import os
import posixpath
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from weightsmith.codecs.golomb import MAX_ORDER
from weightsmith.core.errors import InputError, UsageError, WeightsmithError
from weightsmith.core.notes import note
from weightsmith.core.parallel import thread_count
from weightsmith.core.patterns import Filter, Patterns
from weightsmith.core.report import Failure, TimedReport, reporting
from weightsmith.core.units import plural
from weightsmith.evaluation.usability import hurt_by_rounding, unusable
from weightsmith.formats.model import Model
from weightsmith.jobs.survey.spreadsheet import rows_as_csv
from weightsmith.jobs.survey.tally import GolombCode, SurveyRow, tally
from weightsmith.shrink.fixed_point import check_extents, check_scale, extents_of
from weightsmith.sources.expansion import expand
from weightsmith.sources.source import open_source, require_whole_at
from weightsmith.steps.selection.select import FIXED_POINT, select_tensors
from weightsmith.storage.locations import Location, label_of
from weightsmith.storage.outputs import output_at


@dataclass(frozen=True, kw_only=True)
class SurveyReport(TimedReport):
    scales: list[float]
    order: int
    signed: str
    rows: list[SurveyRow]
    failures: list[Failure]
    hurt: dict[str, str] = field(default_factory=dict)  # what happened to each tensor that was badly hurt
    output: str | None  # the CSV file


@dataclass(frozen=True)
class _Options:
    scales: list[float]
    code: GolombCode
    names: Filter
    threads: int


@reporting
def survey(
    src: Location | Iterable[Location],
    *,
    scale: float | str | Iterable[float | str],
    order: int = 0,
    signed: str = "h264",
    csv: Location | None = None,
    include: Patterns | None = None,
    exclude: Patterns | None = None,
    also: Patterns | None = None,
    force: bool = False,
    threads: int | None = None,
) -> SurveyReport:
    """Report for each model and scale the bits that `quantize` would leave its tensors, and the error.

    `src` is files, folders and CSV lists. A file that cannot be read, or overflows at a scale, is among the
    report's `failures`, and the rest go on.
    """
    options = _Options(
        _scales(scale), _code(order, signed), Filter.of(include, exclude, also), thread_count(threads)
    )
    locations = [src] if isinstance(src, str | os.PathLike) else list(src)
    if not locations:
        raise UsageError("Name at least one file, folder or list to survey.")
    found = expand(locations)
    output = None if csv is None else output_at(csv, force, found.local_inputs())

    hurt: dict[str, str] = {}
    results = [
        result
        for item in found.items
        for result in _survey_item(item.location, item in found.named, options, hurt)
    ]
    rows = [result for result in results if isinstance(result, SurveyRow)]
    if output and rows:
        output.write_file([rows_as_csv(rows, order, signed)])
    note_doubts(rows, hurt)
    return SurveyReport(
        scales=options.scales,
        order=order,
        signed=signed,
        rows=rows,
        failures=found.failures + [result for result in results if isinstance(result, Failure)],
        hurt=hurt,
        output=output.location if output and rows else None,
    )


def _scales(scale: float | str | Iterable[float | str]) -> list[float]:
    given = [scale] if isinstance(scale, str) or not isinstance(scale, Iterable) else scale
    parts = [part for one in given for part in (one.split(",") if isinstance(one, str) else [one])]
    if not parts:
        raise UsageError("Give at least one scale, such as --scale 1e4,1e5.")
    return list(dict.fromkeys(map(check_scale, parts)))


def _code(order: int, signed: str) -> GolombCode:
    if not isinstance(order, int) or not 0 <= order <= MAX_ORDER:
        raise UsageError(f"The Exp-Golomb order must be from 0 to {MAX_ORDER}, not {order!r}.")
    if signed not in ("h264", "sign-bit"):
        raise UsageError(f"The signed form must be h264 or sign-bit, not {signed!r}.")
    return GolombCode(order, "h264" if signed == "h264" else "sign-bit")


def _survey_item(
    location: str, is_named: bool, options: _Options, hurt: dict[str, str]
) -> Iterator[SurveyRow | Failure]:
    """Yield rows and failures for a file, or for each model in an archive, and add to `hurt`."""
    source = label_of(location)
    try:
        if not is_named:
            require_whole_at(location)
        models = open_source(location).usable_models()
        if not models:
            raise InputError(f"{source} holds no weight file.")
    except WeightsmithError as error:
        yield Failure(source, str(error))
        return
    for model in models:
        label = source if len(models) == 1 else posixpath.join(source, model.path)
        try:
            yield from _survey_model(label, model, options, hurt)
        except WeightsmithError as error:
            yield Failure(label, str(error))


def _survey_model(
    label: str, model: Model, options: _Options, hurt: dict[str, str]
) -> Iterator[SurveyRow | Failure]:
    selection = select_tensors(model, options.names, FIXED_POINT)
    tensors = {name: model.as_stored(name, model.checkpoint[name]) for name in selection.chosen}
    threads = options.threads if model.file_bytes > 1 << 20 else 1  # a pool costs more than a small file
    extents = extents_of(tensors, threads)
    scales = []
    for scale in options.scales:
        try:
            check_extents(extents, scale, label)
            scales.append(scale)
        except InputError as error:
            yield Failure(label, str(error))
    for row, errors in tally(label, model, selection, scales, options.code, threads) if scales else ():
        found = hurt_by_rounding(errors)
        hurt.update({f"{label}:{name} at scale {row.scale:g}": what for name, what in found.items()})
        yield row


def note_doubts(rows: list[SurveyRow], hurt: dict[str, str]) -> None:
    """Note the scales that would ruin a model, and what the rows leave out."""
    note(*unusable(hurt))
    files = {row.source: row for row in rows}.values()
    if left := sum(row.left_tensors for row in files):
        note(f"Not counted: {plural(left, 'tensor')} that quantize leaves exact, such as integers.")
    if non_finite := sum(row.non_finite for row in files):
        note(f"Not counted in bits or errors: {plural(non_finite, 'value')} of NaN or infinity.")
