"""The terms that go with a model, and with one that has an adapter merged into it."""

import posixpath
from collections.abc import Container, Mapping
from itertools import chain, count

from weightsmith.core.notes import note
from weightsmith.formats.configs import ModelFiles
from weightsmith.formats.model_card import CARD, Licences, licence_card, licences_in, places_of_terms
from weightsmith.sources.companions import companions_alone, is_licence


def licence_files(model: ModelFiles) -> dict[str, bytes]:
    """Return those of the nearest folder that has any. LICENSES/MIT.txt is named LICENSES-MIT.txt."""
    for place in places_of_terms(model):
        names = {path: posixpath.relpath(path, place.path or ".") for path in place.tree.paths()}
        paths = [path for path, name in names.items() if is_licence(name)]
        own = companions_alone(place.tree, paths, place.path, has_card=False)
        own.note_left()
        if own.kept:
            return {names[path].replace("/", "-"): place.tree.blob(path).read_bytes() for path in own.kept}
    return {}


def card_for_result(model: ModelFiles) -> dict[str, bytes]:
    """Return what takes the place of a model's card, which may be all that gives its licence."""
    return {CARD: licence_card(named)} if (named := licences_in(model)) else {}


def terms_added_by(adapter: ModelFiles, base: ModelFiles) -> dict[str, bytes]:
    """Return the files that keep an adapter's terms beside those of its base."""
    bases, own = licence_files(base), licence_files(adapter)
    added: dict[str, bytes] = {}
    for name, text in own.items():
        if text not in bases.values():
            added[_free_name(name, bases.keys() | added.keys())] = text
    first, second = licences_in(base), licences_in(adapter)
    if first or second:
        first, second = first or _unnamed(bases, own), second or _unnamed(own, bases)
    both = {key: list(dict.fromkeys([*first.get(key, ()), *second.get(key, ())])) for key in first | second}
    if len(both.get("license", ())) > 1 or len(both.get("license_name", ())) > 1:
        note("The adapter and its base have different licences. Both apply to the result.")
    return added | ({CARD: licence_card(both)} if both else {})


def _free_name(name: str, taken: Container[str]) -> str:
    """Return a name by which the file cannot be taken for the base's."""
    prefixes = chain(["adapter-"], (f"adapter-{number}-" for number in count(2)))
    return next(prefix + name for prefix in prefixes if prefix + name not in taken)


def _unnamed(files: Mapping[str, bytes], others: Mapping[str, bytes]) -> Licences:
    """A licence that only a file gives must not pass for the one that the other side's card names."""
    own = (name for name, text in files.items() if text not in others.values())
    return {"license": ["other"]} if any("notice" not in name.lower() for name in own) else {}
