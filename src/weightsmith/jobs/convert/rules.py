"""Reading a file of rename rules. docs/converting.md gives the syntax."""

import os
import tomllib
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

from weightsmith.core.errors import InputError, UsageError
from weightsmith.core.limits import check_limit
from weightsmith.core.patterns import suggest
from weightsmith.core.text import UNICODE, decode_text
from weightsmith.jobs.convert.templates import Template
from weightsmith.storage.locations import Location, exists, label_of, locate_file, place_of

_PRESETS = files(__package__) / "presets"
_FIELDS = ("from", "to", "drop", "optional", "transpose", "axis", "shares")
_MAX_FILE_BYTES = 10_000_000


@dataclass(frozen=True)
class Rule:
    """A renaming, which joins several sources, or splits one among several targets."""

    sources: tuple[Template, ...]
    targets: tuple[Template, ...]
    optional: bool
    transpose: bool | tuple[int, ...]
    axis: int
    shares: tuple[int, ...]


@dataclass(frozen=True)
class RenameRules:
    label: str
    drops: tuple[str, ...]  # name patterns
    rules: tuple[Rule, ...]


def preset_names() -> list[str]:
    return sorted(
        file.name.removesuffix(".toml") for file in _PRESETS.iterdir() if file.name.endswith(".toml")
    )


def preset_text(name: str) -> str:
    if name not in preset_names():
        raise UsageError(f"{name!r} is neither a preset ({', '.join(preset_names())}) nor a rule file.")
    return (_PRESETS / f"{name}.toml").read_text(encoding="utf-8")


def load_rules(rename: Location) -> RenameRules:
    """Read the rules of a preset or a file."""
    label = label_of(rename)
    is_preset = label in preset_names() or not (place_of(rename).suffix or exists(os.fspath(rename)))
    try:
        document = tomllib.loads(preset_text(label) if is_preset else _read_text(rename))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{label} is not valid TOML: {error}.") from None
    tables = document.pop("rule", None)
    if document or not tables or not isinstance(tables, list):
        found = f", but it has {min(document)!r}" if document else ""
        raise InputError(
            f"{label} must hold [[rule]] tables and nothing else{found}. For an example, run: "
            "weightsmith convert --show-rules cpm9g"
        )
    drops: list[str] = []
    rules = []
    for number, table in enumerate(tables, 1):
        try:
            _check_fields(table)
            if "drop" in table:
                drops += _strings(table, "drop")
            else:
                rules.append(_rule(table))
        except ValueError as error:
            raise InputError(f"{label}, rule {number}: {error}") from None
    return RenameRules(label, tuple(drops), tuple(rules))


def _read_text(location: Location) -> str:
    """TOML is UTF-8, but Notepad adds a byte-order mark, and `>` in Windows PowerShell writes UTF-16."""
    blob = locate_file(location, "Give one rule file.")
    check_limit(blob.size, _MAX_FILE_BYTES, "size as a rule file", blob.label)
    if decoded := decode_text(blob.read_bytes(), UNICODE):
        return decoded.text
    raise InputError(f"{blob.label} is not UTF-8 text. Save the rule file as UTF-8.")


def _check_fields(table: object) -> None:
    if not isinstance(table, dict):
        raise ValueError("It is not a table. Start each rule with [[rule]].")
    if unknown := sorted(table.keys() - _FIELDS):
        raise ValueError(f"{unknown[0]!r} is not a field.{suggest(unknown[0], _FIELDS)}")
    if "drop" in table and (len(table) > 1 or isinstance(table["drop"], bool)):
        raise ValueError('`drop` stands alone and takes name patterns, as in drop = "rotary_emb.inv_freq".')


def _rule(table: dict[str, Any]) -> Rule:
    sources = tuple(map(Template.parse, _strings(table, "from")))
    targets = tuple(map(Template.parse, _strings(table, "to")))
    if len(sources) > 1 and len(targets) > 1:
        raise ValueError("A rule can join or split, but not both.")
    for template in sources + targets:
        keys, known = set(template.keys), set(sources[0].keys)
        if keys - known or (template in sources and keys != known):
            raise ValueError(f"{template.text!r} must have the same blanks as {sources[0].text!r}.")

    optional, axis = table.get("optional", False), table.get("axis", 0)
    transpose, shares = table.get("transpose", False), table.get("shares", [1] * len(targets))
    if not isinstance(optional, bool):
        raise ValueError("`optional` must be true or false.")
    if type(axis) is not int or ("axis" in table and len(sources) == len(targets)):
        raise ValueError("`axis` must be a whole number, in a rule that joins or splits.")
    if not isinstance(transpose, bool):
        if not _are_integers(transpose) or sorted(transpose) != list(range(len(transpose))):
            raise ValueError("`transpose` must be true, or list each axis once, as in [0, 2, 1].")
        transpose = tuple(transpose)
    if not _are_integers(shares) or len(shares) != len(targets) or min(shares) < 1:
        raise ValueError("`shares` must list a whole number above zero for each name in `to`.")
    return Rule(sources, targets, optional, transpose, axis, tuple(shares))


def _strings(table: dict[str, Any], field: str) -> list[str]:
    match table.get(field):
        case str(text):
            return [text]
        case [_, *_] as texts if all(isinstance(text, str) for text in texts):
            return list(texts)
    raise ValueError(f"It needs `{field}`: a name in quotes, or a list of them.")


def _are_integers(value: object) -> bool:
    return isinstance(value, list) and all(type(item) is int for item in value)
