"""The licence in the front matter of a model's README.md."""

import posixpath
import re
from typing import TypeAlias

from weightsmith.core.notes import note
from weightsmith.formats.configs import ModelFiles
from weightsmith.storage.tree import folders_above

CARD = "README.md"
Licences: TypeAlias = dict[str, list[str]]  # by the Hub's keys, of which none is left empty

_ALL_LINKS = "license_links"  # our own key, as the Hub takes a list only for `license`
_LICENCES_ALONE = re.compile(r"---\n((license|- | ).*\n)+---\n")


def places_of_terms(files: ModelFiles) -> list[ModelFiles]:
    """Return a model's folder, and then those above it in its source, whose terms cover it too."""
    folders = folders_above(posixpath.join(files.path, CARD))
    return [ModelFiles(files.tree, folder) for folder in reversed(folders)]


def licences_in(files: ModelFiles) -> Licences:
    return next(filter(None, map(_in_card, places_of_terms(files))), {})


def is_web_address(link: str) -> bool:
    """A path would lead nowhere once the model has left its folder."""
    return link.startswith(("http://", "https://"))


def licence_card(licences: Licences) -> bytes:
    """Return a card that gives nothing else, and so stays true of any model that is made from its own."""
    from huggingface_hub import CardData

    kinds, links = licences.get("license", []), licences.get("license_link", [])
    data = CardData()
    for key, value in as_one_licence(licences | {"license": kinds[:1]}).items():
        data[key] = value
    if len(kinds) > 1:
        data["license"] = kinds
    if len(links) > 1:
        data[_ALL_LINKS] = links
    return f"---\n{data.to_yaml()}\n---\n".encode()


def is_licence_card(text: str) -> bool:
    return bool(_LICENCES_ALONE.fullmatch(text))


def as_one_licence(licences: Licences) -> dict[str, str]:
    """Return front matter that the Hub takes: one licence, whose name is in small letters."""
    kinds, names, links = (licences.get(key, []) for key in ("license", "license_name", "license_link"))
    names = [slug for each in names if (slug := "-".join(re.findall(r"[a-z0-9.]+", each.lower())))]
    if len(kinds) > 1:
        kinds, names = ["other"], [each for each in kinds if each != "other" or not names] + names
    fields = {
        "license": "".join(kinds),
        "license_name": "-and-".join(names),
        "license_link": "".join(links[:1]),
    }
    return {key: value for key, value in fields.items() if value}


def _in_card(files: ModelFiles) -> Licences:
    try:
        if not files.has(CARD) or not (text := files.text(CARD)).lstrip().startswith("---"):
            return {}
        from huggingface_hub.repocard import RepoCard

        card = RepoCard("\n".join(line.rstrip() for line in text.splitlines())).data.to_dict()
    except Exception:  # YAML's errors among others. The model runs as well without its card.
        note(f"{files.label_of(CARD)} could not be read as a model card, so its licence is not passed on.")
        return {}
    card["license_link"] = card.get(_ALL_LINKS) or card.get("license_link")
    found = {}
    for key in ("license", "license_name", "license_link"):
        values = value if isinstance(value := card.get(key), list) else [value]
        found[key] = [" ".join(each.split()) for each in values if isinstance(each, str) and each.strip()]
    found["license"] = [each.lower() for each in found["license"]]
    found["license_link"] = [x.replace(" ", "%20") for x in found["license_link"] if is_web_address(x)]
    return {key: values for key, values in found.items() if values}
