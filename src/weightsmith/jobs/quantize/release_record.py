"""What earlier runs put in a release's folder, so that a later one knows its own files from all others."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path

import xxhash

from weightsmith.core.errors import OutputError
from weightsmith.jobs.quantize.release_report import ReleasedSize
from weightsmith.storage.local import FileBlob
from weightsmith.storage.outputs import Output
from weightsmith.storage.rules import Chunks

_NAME = ".weightsmith.json"


@dataclass
class Record:
    model: str = ""  # a hash of its weights and metadata
    context: int | None = None
    sizes: dict[str, ReleasedSize] = field(default_factory=dict)
    options: dict[str, str] = field(default_factory=dict)  # for each size, a hash of what else shaped it
    hashes: dict[str, str] = field(default_factory=dict)  # of each file, as it was written

    @staticmethod
    def read(folder: Path, force: bool) -> "Record":
        try:
            record = Record(**json.loads((folder / _NAME).read_bytes()))
            record.sizes = {name: ReleasedSize(**each) for name, each in record.sizes.items()}  # type: ignore[arg-type]
        except (OSError, ValueError, TypeError, AttributeError):
            if (folder / _NAME).exists() and not force:
                raise OutputError(
                    f"{folder / _NAME} is damaged, so the release cannot be checked. --force replaces it."
                ) from None
            return Record()
        record.hashes = {name: each for name, each in record.hashes.items() if Path(name).name == name}
        return record

    def write(self, folder: Path) -> None:
        Output(folder / _NAME, force=True).write_file([json.dumps(asdict(self), indent=1).encode()])

    def forget_changed(self, folder: Path) -> None:
        """Forget the sizes whose files are gone or changed."""
        own = self.sizes.values()
        self.sizes = {x.name: x for x in own if all(self.is_ours(folder / each) for each in x.files)}

    def is_ours(self, path: Path) -> bool:
        is_known = path.name in self.hashes and path.is_file()
        return is_known and hash_of(FileBlob(path).chunks()) == self.hashes[path.name]

    def note_written(self, paths: Iterable[Path]) -> None:
        self.hashes |= {each.name: hash_of(FileBlob(each).chunks()) for each in paths}


def hash_of(chunks: Chunks) -> str:
    hasher = xxhash.xxh3_128()
    for chunk in chunks:
        hasher.update(chunk if isinstance(chunk, bytes) else chunk.data)
    return hasher.hexdigest()
