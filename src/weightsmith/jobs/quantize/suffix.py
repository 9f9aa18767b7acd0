"""The name of an output that keeps its source's format."""

from pathlib import PurePath

from weightsmith.core.errors import UsageError
from weightsmith.formats.model import Model
from weightsmith.formats.registry import FORMATS
from weightsmith.storage.locations import Place


def check_suffix(verb: str, path: Place, model: Model) -> None:
    """Refuse a name that promises another format. The source's own suffix is always allowed."""
    others = {suffix for format in FORMATS if format.name != model.format for suffix in format.suffixes}
    if path.suffix.lower() in (others | {".wsz"}) - {PurePath(model.path).suffix.lower()}:
        raise UsageError(
            f"{verb} keeps the source's format, {model.format}, so it cannot write {path}. "
            "Use convert for another format, or pack for an archive."
        )
