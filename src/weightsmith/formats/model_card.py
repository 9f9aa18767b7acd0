"""The licence in the front matter of a model's README.md."""

import json
from typing import TypeAlias

from weightsmith.core.notes import note
from weightsmith.formats.configs import ModelFiles

CARD = "README.md"
Licences: TypeAlias = dict[str, list[str]]  # by the Hub's keys, of which none is left empty


def licences_in(files: ModelFiles) -> Licences:
    try:
        if not files.has(CARD) or not (text := files.text(CARD)).lstrip().startswith("---"):
            return {}
        from huggingface_hub.repocard import RepoCard

        card = RepoCard(text).data.to_dict()
    except Exception:  # YAML's errors among others. The model runs as well without its card.
        note(f"{files.label_of(CARD)} could not be read as a model card, so its licence is not passed on.")
        return {}
    found = {}
    for key in ("license", "license_name", "license_link"):
        values = value if isinstance(value := card.get(key), list) else [value]
        found[key] = [each for each in values if each and isinstance(each, str)]
    found["license_link"] = [x.replace(" ", "%20") for x in found["license_link"] if is_web_address(x)]
    return {key: values for key, values in found.items() if values}


def is_web_address(link: str) -> bool:
    """A path would lead nowhere once the model has left its folder."""
    return link.startswith(("http://", "https://"))


def card_with_both(base: Licences, tuned: Licences) -> bytes:
    """Return the front matter of a merged model, to which the licences of both its parts apply."""
    both = {key: list(dict.fromkeys([*base.get(key, ()), *tuned.get(key, ())])) for key in base | tuned}
    return f"---\n{json.dumps(both, ensure_ascii=False)}\n---\n".encode()
