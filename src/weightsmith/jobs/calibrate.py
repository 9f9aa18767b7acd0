"""Run a model on a little data, and keep what compression needs to know about each layer."""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

from weightsmith.core.errors import UsageError
from weightsmith.core.extras import require_extra
from weightsmith.core.parallel import core_count
from weightsmith.core.report import TimedReport, reporting
from weightsmith.formats.identities import identities_of
from weightsmith.formats.model import Model
from weightsmith.formats.statistics import SUFFIX, encode_layers, join_parts
from weightsmith.shrink.coverage import Calibrated, Coverage, coverage_of, covered_layers
from weightsmith.sources.generators import IDS
from weightsmith.sources.inputs import Inputs, Numbers
from weightsmith.sources.pretrained import note_unused_trust, open_pretrained
from weightsmith.sources.source import open_source
from weightsmith.steps.calibration import calibrated_on
from weightsmith.steps.dependants import replacing
from weightsmith.steps.evaluate import NO_DEVICE_FOR_ONNX, Runner
from weightsmith.steps.held_out import fingerprint_of
from weightsmith.steps.names import beside
from weightsmith.steps.results import output_for
from weightsmith.steps.texts import GraphText
from weightsmith.storage.locations import Location
from weightsmith.storage.needs import Needs
from weightsmith.text.corpus import Corpus


@dataclass(frozen=True, kw_only=True)
class CalibrateReport(Coverage, TimedReport):
    source: str
    output: str
    output_bytes: int
    data: str  # what the model was run on
    samples: int  # for text, its windows
    tokens: int | None


@reporting
def calibrate(
    src: Location,
    dst: Location | None = None,
    *,
    inputs: Location | None = None,
    image_size: Numbers | None = None,
    image_mean: Numbers | None = None,
    image_std: Numbers | None = None,
    text: Location | None = None,
    tokens: int | None = None,
    blend: bool | None = None,
    device: str | None = None,
    adapter: Location | None = None,
    any_base: bool = False,
    member: str | None = None,
    trust_remote_code: bool = False,
    force: bool = False,
    threads: int | None = None,
) -> CalibrateReport:
    """Write the statistics that `pack`, `prune` and `quantize` take as `calibration`.

    An ONNX model runs on all of `inputs`, or on `text`. A transformers model or a GGUF file runs on
    `device`, on about `tokens` tokens: spread over `text`, or else written by the model itself. A model that
    can write blends `text` with as much of its own, unless `blend` is false. A run that was cut short is
    resumed. For any other torch module, use `weightsmith.torch.calibrate`.
    """
    _check_options(inputs, text, tokens, blend, device)
    cores = core_count(threads)
    samples = Inputs.of(inputs, image_size, image_mean, image_std)
    source = open_source(src, adapter=adapter, any_base=any_base)
    pretrained = open_pretrained(source, member, pairs=True)
    model = pretrained.model
    output = output_for(source, beside(source, suffix=SUFFIX) if dst is None else dst, force, [inputs, text])
    corpus = Corpus(text, blend, tokens)
    data = samples or corpus
    if model.format.has_graph and samples is None:
        if text is None or device not in (None, "cpu"):
            raise UsageError(
                f"{model.label} is an ONNX model, which needs --inputs X.npz or --text FILE to run on, "
                "and takes no --device."
            )
        maker = GraphText(pretrained, trust_remote_code, threads)
        data, samples = maker.to_calibrate(corpus)
        del maker  # it may hold the model
    confirm = partial(Needs.confirm, activity="Calibrating", threads=cores, device=device)
    calibration = (  # the statistics lie on disk in parts, and then also whole
        calibrated_on(
            corpus, pretrained, output, Runner(trust_remote_code, device, threads), confirm, copies=2
        )
        if samples is None
        else nullcontext(_from_inputs(model, samples, str(data), threads))
    )
    with calibration as done, replacing(output, [output.path], threads):
        output_bytes = join_parts(done.parts, done.identities, output, fingerprint_of(data, model, threads))
    note_unused_trust(trust_remote_code, runs_on_text=not inputs)
    return CalibrateReport(
        source=source.label,
        output=output.location,
        output_bytes=output_bytes,
        data=done.data,
        samples=done.samples,
        tokens=done.tokens,
        layers=done.coverage.layers,
        unreached=done.coverage.unreached,
    )


def _check_options(
    inputs: Location | None, text: Location | None, tokens: int | None, blend: bool | None, device: str | None
) -> None:
    if inputs is not None and text is not None:
        raise UsageError("Give either --inputs X.npz for an ONNX model or --text FILE for a language model.")
    if tokens is not None and (inputs is not None or tokens < 2):
        raise UsageError("--tokens says how much text a language model reads, and must be at least 2.")
    if blend and text is None:
        raise UsageError("--blend adds the model's own samples to --text, so it needs --text FILE.")
    if inputs is not None and device not in (None, "cpu"):
        raise UsageError(NO_DEVICE_FOR_ONNX)


def _from_inputs(model: Model, inputs: Inputs, label: str, threads: int | None) -> Calibrated:
    model.require_graph("--inputs", "use --text for a language model, or else weightsmith.torch.calibrate")
    require_extra("onnx", "Calibrating an ONNX model")
    from weightsmith.onnx.measure.calibration import calibrate_model

    layers, samples = calibrate_model(model, inputs, threads)
    coverage = coverage_of(covered_layers(layers), model.checkpoint, model.label)
    tokens = sum(window[IDS].size for window in inputs.made) if inputs.is_text else None
    return Calibrated(
        coverage, [encode_layers(layers)], identities_of(model.checkpoint), label, samples, tokens
    )
