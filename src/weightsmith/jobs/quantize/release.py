"""A folder to publish: several sizes from one calibration, a model card, and a Modelfile."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from weightsmith.core.errors import InputError, MissingExtraError, OutputError, UsageError
from weightsmith.core.notes import note
from weightsmith.core.units import some_of
from weightsmith.formats.gguf.ollama import modelfile
from weightsmith.formats.identities import digest_of
from weightsmith.formats.model_card import CARD
from weightsmith.formats.table import GGUF
from weightsmith.jobs.quantize.card import PLOT, Card
from weightsmith.jobs.quantize.gguf_files import GgufFiles
from weightsmith.jobs.quantize.language import LanguageReport
from weightsmith.jobs.quantize.release_record import Record, hash_of
from weightsmith.jobs.quantize.release_report import ReleasedSize, ReleaseReport
from weightsmith.jobs.quantize.target import Options
from weightsmith.llama.memory import ContextMemory
from weightsmith.sources.adapters import hub_repo
from weightsmith.sources.licences import licence_files
from weightsmith.steps.names import beside, model_name
from weightsmith.steps.results import output_for
from weightsmith.storage.locations import locate
from weightsmith.storage.outputs import Output

_FLOAT_TAG = re.compile(r"(?i)[._-](b?f|fp)(16|32)$|[._-]q8_0$")


def write_release(options: Options, precisions: Mapping[str, str | None]) -> ReleaseReport:
    """Make those of the sizes that are missing. Each is named by its key in `precisions`."""
    source = options.source()
    home = output_for(
        source, beside(source, "GGUF", "") if options.dst is None else options.dst, True, options.read
    )
    if not isinstance(folder := home.path, Path) or folder.suffix.lower() == GGUF.suffix or folder.is_file():
        raise UsageError(f"A release goes into a local folder, and not into {home.location}.")
    record, name = Record.read(folder, options.force), _plain(_FLOAT_TAG.sub("", model_name(source)))
    record.context = record.context if options.context is None else options.context
    job = GgufFiles(options := replace(options, context=record.context))
    record.forget_changed(folder)
    if record.model != (model := _model_hash(job)):
        if record.sizes and not options.force:
            raise OutputError(
                f"{home.location} holds a release of other weights or metadata. Check the source and any "
                "--adapter, or give another folder. --force replaces the release."
            )
        record.model, record.sizes = model, {}
    shaping = _options_hash(options)
    made = {label for label in record.sizes if record.options.get(label) == shaping and not options.force}
    due = {label: each for label, each in precisions.items() if label not in made}
    try:
        outputs = {
            x: Output(folder / f"{name}-{key}.gguf", options.force, home.inputs) for key, x in due.items()
        }
    except OutputError as error:
        raise OutputError(f"{error} It was made with other options or data, or has changed.") from None
    memory = _memory(job)
    for label, report in zip(due, job.write(outputs, home) if due else (), strict=True):
        record.sizes[label], record.options[label] = _released(label, report, options), shaping
        record.note_written(folder / each for each in report.files)
        record.write(folder)

    sizes = sorted(record.sizes.values(), key=lambda each: -each.bytes)
    usable = [each for each in sizes if not each.unusable]
    texts = _texts(job, name, usable, memory) if usable else {}
    written = _renew(home, folder, texts, record, options.force)
    record.write(folder)
    listed = {file for each in sizes for file in each.files}
    if others := sorted(each.name for each in folder.glob("*.gguf") if each.name not in listed):
        note(f"These are no part of this release, and are left out of its upload: {some_of(others)}.")
    patterns = [*(each.files[0].replace("-00001-of-", "-*-of-") for each in usable), *texts]
    upload = ["hf", "upload", f"{name}-GGUF", str(folder), ".", *(f"--include={each}" for each in patterns)]
    return ReleaseReport(
        source=source.label,
        adapter=source.adapter.label if source.adapter else None,
        output=home.location,
        sizes=sizes,
        made=list(due),
        context=memory.context if memory else None,
        context_bytes=memory.cache + memory.buffers if memory else None,
        written=written,
        upload=shlex.join(upload) if usable else None,
        unusable=[
            f"{x.name}, which the card omits: {why}"
            for x in sizes
            if x.name in precisions
            for why in x.unusable
        ],
    )


def _plain(name: str) -> str:
    """Return a name that the Hub, Ollama and a shell all take as it is."""
    return "-".join(re.findall(r"[A-Za-z0-9]+(?:[._][A-Za-z0-9]+)*", name))[:80].strip("-._") or "model"


def _model_hash(job: GgufFiles) -> str:
    tensors = (digest_of(each.tensor).encode() for each in job.conversion.tensors.values())
    return hash_of([*tensors, *job.conversion.header.pairs().values()])


def _options_hash(options: Options) -> str:
    """Hash all that shapes a file, beside the model and its size. Data counts by what it holds."""
    places = [None if each is None else locate(each) for each in options.read]
    data = [each and each[1] and hash_of(each[0].blob(each[1]).chunks()) for each in places]
    flags = options.blend, options.no_calibration, options.refit, options.max_shard_size
    return hash_of([repr([data, flags, options.names, options.fit and options.context]).encode()])


def _memory(job: GgufFiles) -> ContextMemory | None:
    try:
        return job.room.beside
    except (InputError, MissingExtraError) as error:
        note(f"The card does not give the memory that each file takes. {str(error).splitlines()[0]}")
        return None


def _released(label: str, report: LanguageReport, options: Options) -> ReleasedSize:
    run, kind = report.run, "held-out text" if options.text else "text that the original wrote"
    output = run.outputs[0] if run else None
    return ReleasedSize(
        name=label,
        files=report.files,
        bytes=report.output_bytes,
        bits_per_weight=report.bits_per_weight,
        is_calibrated=report.calibration is not None,
        kl=output.kl if output else None,
        top1_agreement=output.top1_agreement if output else None,
        measured_on=f"in {report.engine}, on {run.tokens:,} tokens of {kind}" if run else None,
        unusable=report.unusable,
    )


def _texts(
    job: GgufFiles, name: str, sizes: list[ReleasedSize], memory: ContextMemory | None
) -> dict[str, bytes]:
    """Return the files that go beside the models."""
    header, source = job.conversion.header, job.source
    tuned = hub_repo(source.adapter) if source.adapter else None
    card = Card(
        name=name,
        base=tuned or hub_repo(source),
        is_base_quantized=bool(tuned or not source.adapter),
        has_adapter=source.adapter is not None,
        metadata=header.metadata,
        sizes=sizes,
        memory=memory,
    )
    texts = {CARD: card.text(), PLOT: card.plot()}
    if single := [each for each in sizes if len(each.files) == 1]:
        usual = min(single, key=lambda each: (each.name != "Q4_K_M", abs(each.bits_per_weight - 5)))
        texts["Modelfile"] = modelfile(header, usual.files[0])
    else:
        note("There is no Modelfile, since Ollama takes no split file.")
    return {file: text.encode() for file, text in texts.items() if text} | licence_files(job.original.files)


def _renew(home: Output, folder: Path, texts: Mapping[str, bytes], record: Record, force: bool) -> list[str]:
    """Write the texts and remove outdated ones, but for those that somebody else wrote or changed."""
    for name in [each for each in record.hashes if each not in texts and not each.endswith(GGUF.suffix)]:
        if record.is_ours(folder / name):
            Output(folder / name, True, home.inputs).remove()
    written = []
    for name, data in texts.items():
        if (path := folder / name).is_file() and not (
            force or record.is_ours(path) or path.read_bytes() == data
        ):
            note(f"{path} was kept as it is, and may be out of date. Delete it and run again to renew it.")
        else:
            Output(path, True, home.inputs).write_file([data])
            written.append(name)
    record.note_written(folder / each for each in written)
    return written
