"""Making a model's GGUF files: calibrate once, and for each size choose types, round, evaluate and write."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial

from weightsmith.core.parallel import core_count
from weightsmith.evaluation.budget import Budget
from weightsmith.evaluation.outputs import Run
from weightsmith.evaluation.usability import unusable
from weightsmith.formats.gguf.carried import conversion_of, require_unquantised
from weightsmith.formats.gguf.choices import TypeChoices
from weightsmith.formats.gguf.conversion import convert_to_gguf
from weightsmith.formats.gguf.imatrix import read_imatrix
from weightsmith.formats.gguf.parts import kind_of
from weightsmith.formats.gguf.presets import HEAD, TABLES
from weightsmith.formats.gguf.writer import gguf_files, write_gguf
from weightsmith.formats.shard_writer import parse_size
from weightsmith.formats.table import GGUF
from weightsmith.jobs.quantize.gguf_evaluation import TORCH, engine_for, evaluation_in, late_engine
from weightsmith.jobs.quantize.gguf_needs import later_needs
from weightsmith.jobs.quantize.gguf_refit import Refitter
from weightsmith.jobs.quantize.gguf_room import Room
from weightsmith.jobs.quantize.language import (
    REMEDY,
    LanguageReport,
    blindly_rounded,
    check_held_out,
    hurt_in,
    smallest_within,
    unmeasured,
)
from weightsmith.jobs.quantize.target import Options
from weightsmith.quant.allocate import Candidates, LayerChoice, shrunk_by_kind
from weightsmith.quant.choices import UNMEASURED
from weightsmith.quant.model import QuantizedModel
from weightsmith.quant.quantizer import Quantizer, needs_of
from weightsmith.quant.schemes.scheme import Scheme
from weightsmith.quant.statistics import ModelStatistics
from weightsmith.sources.pretrained import open_pretrained
from weightsmith.steps.calibration import CalibrationSource
from weightsmith.steps.evaluate import Runner
from weightsmith.steps.names import model_name
from weightsmith.steps.results import earlier_parts, write_gguf_files
from weightsmith.steps.selection.select import REBUILD, select_tensors
from weightsmith.storage.needs import Needs
from weightsmith.storage.outputs import Output
from weightsmith.storage.rules import Chunks


@dataclass(frozen=True)
class _Calibrated:
    """What all the sizes share."""

    label: str | None
    statistics: ModelStatistics
    lacking: list[str]  # the tensors that no data reached
    quantizer: Quantizer
    candidates: Mapping[str, Candidates[Scheme]]


class GgufFiles:
    """Making one opens the model, and refuses what cannot be done with it."""

    def __init__(self, options: Options) -> None:
        self._options, self._budget = (
            options,
            None if options.budget is None else Budget.parse(options.budget),
        )
        self._shard_bytes = None if options.max_shard_size is None else parse_size(options.max_shard_size)
        self._data = data = CalibrationSource(
            options.text, options.blend, options.calibration, options.no_calibration, options.imatrix
        )
        self._threads = core_count(options.threads)
        self._runner = runner = Runner(options.trust_remote_code, options.device, self._threads)
        self.source = source = options.source()
        self.original = original = open_pretrained(source, options.member)
        if (model := original.model).format is GGUF:
            require_unquantised(model)
            self.conversion = conversion = conversion_of(model)
        else:
            conversion = convert_to_gguf(model.checkpoint, original.files, original.label, model_name(source))
            self.conversion = conversion
        self._engine = engine_for(original, data, runner, has_budget=bool(self._budget))
        self._refitter = Refitter(options.refit, original, conversion, data, runner)
        self._evaluation = cache(
            partial(evaluation_in, original, conversion, data, runner, bool(self._budget))
        )
        self._powers = {} if data.imatrix is None else read_imatrix(data.imatrix, conversion, model.label)
        other_names = {name: each.sources for name, each in conversion.tensors.items()}
        left = select_tensors(model, options.names, REBUILD, other_names=other_names).left
        self._left = left | {alias: left[x] for alias, x in model.checkpoint.aliases.items() if x in left}
        self.room = Room(options, conversion, original.label, self._shard_bytes)

    def write(self, outputs: Mapping[str | None, Output], home: Output) -> Iterator[LanguageReport]:
        """Yield the report of each precision's file once it is written. Calibrating works beside `home`."""
        choices = {each: self._choices(each) for each in outputs}
        every = next(iter(choices.values())) if len(choices) == 1 else self._choices(None)
        later = needs_of(every.sets, self._data.has_hessians)
        for each, output in outputs.items():
            if self._shard_bytes:
                earlier_parts(output)
            later = later.then(
                self._needs(choices[each], output, is_first=output is next(iter(outputs.values())))
            )
        check_held_out(self._data, self.original.model, self._threads, self._budget)

        def confirm(calibrating: Needs) -> None:
            calibrating.then(later).confirm("Quantising", self._threads, self._runner.device)
            self._evaluation(self._engine)  # a model that cannot be run is refused before it is calibrated

        with self._data.statistics(self.original, home, self._runner, confirm) as (statistics, label):
            # llama-imatrix passes over the embedding and the head.
            known = {*TABLES, HEAD, *self._powers} if self._powers else ()
            lacking = [name for name in unmeasured(every, statistics) if label and name not in known]
            quantizer = Quantizer(every.sparing(lacking).sets, statistics, self._threads)
            candidates = quantizer.candidates()
            if self._data.has_hessians:  # or else no sensitivity was measured
                kinds = {name: kind_of(name) for name in candidates if name not in lacking}
                candidates = shrunk_by_kind(candidates, kinds)
            calibrated = _Calibrated(label, statistics, lacking, quantizer, candidates)
            for each, output in outputs.items():
                yield self._write(choices[each].within(every).sparing(lacking), calibrated, output)

    def _choices(self, precision: str | None) -> TypeChoices:
        return TypeChoices.of(self.conversion, precision, self._left, self._powers)

    def _needs(self, choices: TypeChoices, output: Output, is_first: bool) -> Needs:
        bits = self.room.bits_for(choices)
        return later_needs(
            choices,
            None if self._budget else bits,
            output.path,
            is_first=is_first,
            runs=self._engine is not None,
            refits=self._refitter.is_wanted(bits),
            copies=self.original.model.format is not GGUF and self._engine != TORCH,
        )

    def _write(self, choices: TypeChoices, calibrated: _Calibrated, output: Output) -> LanguageReport:
        conversion, budget, engine, source = self.conversion, self._budget, self._engine, self.source

        def chunks(quantized: QuantizedModel) -> Chunks:
            return write_gguf(conversion, choices.stored(quantized), choices.file_type(quantized))

        def attempt(bits: float) -> tuple[QuantizedModel, Run | None]:
            quantized = self._refitter.quantize(
                calibrated.quantizer, choices.choose(calibrated.candidates, bits)
            )
            return quantized, self._evaluation(engine)(quantized, chunks(quantized))

        if budget:
            best, run = smallest_within(budget, attempt, *choices.extent())
        else:
            best, run = attempt(self.room.bits_for(choices))
        if engine is None and (engine := late_engine(best)):
            run = self._evaluation(engine)(best, chunks(best))
        vectors = {name: each.tensor for name, each in conversion.tensors.items() if not each.is_matrix}
        hurt = {} if run else hurt_in(best, vectors, calibrated.statistics)
        hurt |= {} if run or calibrated.label else blindly_rounded(best)
        stored = choices.stored(best)
        size = sum(each.nbytes for each in stored.values())
        files = gguf_files(output.path.name, conversion, stored, choices.file_type(best), self._shard_bytes)
        output_bytes = write_gguf_files(output, files, size)
        return LanguageReport(
            source=source.label,
            adapter=source.adapter.label if source.adapter else None,
            output=str(output.path.parent / next(iter(files))) if len(files) > 1 else output.location,
            files=list(files),
            precision=choices.precision,
            budget=str(budget) if budget else None,
            calibration=calibrated.label,
            uncalibrated=dict.fromkeys(calibrated.lacking, UNMEASURED),
            source_bytes=self.original.model.file_bytes,
            output_bytes=output_bytes,
            bits_per_weight=8 * size / choices.weights,
            memory=self.room.shares(size),
            refitted=str(self._refitter.corpus) if best.refitted else None,
            layers=[
                LayerChoice(
                    name=name,
                    weights=each.tensor.size,
                    precision=stored[name].type.name,
                    reason=choices.reasons.get(name),
                )
                for name, each in conversion.tensors.items()
                if each.is_matrix or stored[name].type.name == "MXFP4"
            ],
            run=run,
            engine=engine if run else None,
            hurt=hurt,
            # The bits are those of the rounded tensors, since floats beside them make the loss no smaller.
            unusable=[] if budget else unusable(hurt, run.outputs if run else [], best.bits, REMEDY),
            passed=True if budget else None,
        )
