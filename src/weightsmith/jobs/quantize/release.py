"""A folder to publish: several sizes from one calibration, a model card, and a Modelfile."""

import json
import re
import shlex
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

import xxhash

from weightsmith.core.errors import InputError, MissingExtraError, OutputError, UsageError
from weightsmith.core.notes import note
from weightsmith.formats.gguf.ollama import modelfile
from weightsmith.formats.identities import digest_of
from weightsmith.formats.table import GGUF
from weightsmith.jobs.quantize.card import PLOT, Card
from weightsmith.jobs.quantize.gguf_files import GgufFiles
from weightsmith.jobs.quantize.language import LanguageReport
from weightsmith.jobs.quantize.release_report import ReleasedSize, ReleaseReport
from weightsmith.jobs.quantize.target import Options
from weightsmith.llama.memory import ContextMemory
from weightsmith.sources.adapters import hub_repo
from weightsmith.steps.names import beside, model_name
from weightsmith.steps.results import output_for
from weightsmith.storage.outputs import Output

_RECORD = ".weightsmith.json"
_LICENCE = re.compile(r"(?i)(licen[cs]e|notice|use_policy)[\w.-]*")
_FLOAT_TAG = re.compile(r"(?i)[._-](b?f|fp)(16|32)$|[._-]q8_0$")
# Those that change a file, beside its size and the model itself.
_SHAPING = "text", "blend", "calibration", "imatrix", "no_calibration", "refit", "include", "exclude"


@dataclass
class _Record:
    """What earlier runs made in the folder, so that this one knows its own files from anybody else's."""

    work: str  # a hash of the model and the options
    sizes: dict[str, ReleasedSize] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)  # the hash of each other file, as it was written

    @staticmethod
    def read(folder: Path, work: str) -> "_Record":
        try:
            fields = json.loads((folder / _RECORD).read_bytes())
            sizes = [ReleasedSize(**each) for each in fields["sizes"].values() if fields["work"] == work]
            return _Record(work, {x.name: x for x in sizes if _is_whole(folder, x)}, dict(fields["texts"]))
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return _Record(work)

    def write(self, folder: Path) -> None:
        Output(folder / _RECORD, force=True).write_file([json.dumps(asdict(self), indent=1).encode()])


def write_release(options: Options, precisions: Mapping[str, str | None]) -> ReleaseReport:
    """Make those of the sizes that are missing. Each is named by its key in `precisions`."""
    job = GgufFiles(options)
    source, name = job.source, _plain(_FLOAT_TAG.sub("", model_name(job.source)))
    dst = beside(source, "GGUF", "") if options.dst is None else options.dst
    home = output_for(source, dst, True, options.read)
    if not isinstance(folder := home.path, Path) or folder.suffix.lower() == GGUF.suffix or folder.is_file():
        raise UsageError(f"A release goes into a local folder, and not into {home.location}.")
    record = _Record.read(folder, _work(job, options))
    due = {label: each for label, each in precisions.items() if options.force or label not in record.sizes}
    try:
        outputs = {
            x: Output(folder / f"{name}-{key}.gguf", options.force, home.inputs) for key, x in due.items()
        }
    except OutputError as error:
        raise OutputError(f"{error} It is not from this model with these options, or is not whole.") from None
    memory = _memory(job)
    for label, report in zip(due, job.write(outputs, home) if due else (), strict=True):
        record.sizes[label] = _released(label, report, options)
        record.write(folder)

    sizes = sorted(record.sizes.values(), key=lambda each: -each.bytes)
    usable = [each for each in sizes if not each.unusable]
    texts = _texts(job, name, usable, memory) if usable else {}
    written = [each for each, data in texts.items() if _put(folder, each, data, record, options.force, home)]
    record.write(folder)
    ruined = [word for each in sizes if each.unusable for file in each.files for word in ("--exclude", file)]
    return ReleaseReport(
        source=source.label,
        adapter=source.adapter.label if source.adapter else None,
        output=home.location,
        sizes=sizes,
        made=list(due),
        context=memory.context if memory else None,
        context_bytes=memory.cache + memory.buffers if memory else None,
        written=written,
        upload=shlex.join(["hf", "upload", f"{name}-GGUF", str(folder), ".", "--exclude", _RECORD, *ruined]),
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


def _work(job: GgufFiles, options: Options) -> str:
    tensors = (digest_of(each.tensor) for each in job.conversion.tensors.values())
    shaping = (getattr(options, each) for each in (*_SHAPING, "max_shard_size"))
    described = repr([*tensors, *(str(each) for each in shaping), options.fit and options.context])
    return xxhash.xxh3_128_hexdigest(b"".join([described.encode(), *job.conversion.header.pairs().values()]))


def _is_whole(folder: Path, size: ReleasedSize) -> bool:
    paths = [folder / each for each in size.files]
    return all(each.is_file() for each in paths) and sum(each.stat().st_size for each in paths) == size.bytes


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
    single = [each for each in sizes if len(each.files) == 1]  # Ollama takes no split file
    usual = min(single or sizes, key=lambda each: (each.name != "Q4_K_M", abs(each.bits_per_weight - 5)))
    tuned = hub_repo(source.adapter) if source.adapter else None
    card = Card(
        name=name,
        base=tuned or hub_repo(source),
        is_base_quantized=bool(tuned or not source.adapter),
        metadata=header.metadata,
        sizes=sizes,
        usual=usual,
        memory=memory,
    )
    texts = {"README.md": card.text(), PLOT: card.plot()}
    if single:
        texts["Modelfile"] = modelfile(header, usual.files[0])
    else:
        note("There is no Modelfile, since Ollama takes no split file.")
    files = job.original.files
    licences = [x for x in files.tree.paths() if not files.path and _LICENCE.fullmatch(x)]
    return {file: text.encode() for file, text in texts.items() if text} | {
        each: files.blob(each).read(0, files.blob(each).size) for each in licences if job.original.has_config
    }


def _put(folder: Path, name: str, data: bytes, record: _Record, force: bool, home: Output) -> bool:
    """Write a file, unless one is there that somebody else wrote or changed."""
    path, ours = folder / name, (record.texts.get(name), xxhash.xxh3_64_hexdigest(data))
    if path.is_file() and not force and xxhash.xxh3_64_hexdigest(path.read_bytes()) not in ours:
        note(f"{path} was kept as it is, and may be out of date. Delete it and run again to renew it.")
        return False
    Output(path, True, home.inputs).write_file([data])
    record.texts[name] = ours[1]
    return True
