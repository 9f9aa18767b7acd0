"""What programs show of a model, and how they sample from it: GGUF's `general` metadata."""

import os
import re
from collections.abc import Mapping
from urllib.parse import quote

from gguf import GGUFWriter

from weightsmith.formats.configs import GENERATION_CONFIG, ModelFiles
from weightsmith.formats.gguf.config import Config
from weightsmith.formats.model_card import Licences, is_web_address, licences_in

# For each of the Hub's keys: GGUF's, and what joins several values. llama.cpp's converter set the comma.
_LICENCE_KEYS = {
    "license": ("general.license", ","),
    "license_name": ("general.license.name", " and "),
    "license_link": ("general.license.link", " "),
}
# llama.cpp tokenizes otherwise if the name holds phi-3, phi3 or modern-bert, and may then fail to load.
_PHI3, _MODERN_BERT = re.compile(r"(?i)(?<=phi)-?(?=3)"), re.compile(r"(?i)(?<=modern)-(?=bert)")
# transformers' name, GGUF's, and the value that transformers samples with if it is given none.
_SAMPLING = (
    ("temperature", "temp", 1.0),
    ("top_k", "top_k", 50),
    ("top_p", "top_p", 1.0),
    ("min_p", "min_p", 0.0),
    ("repetition_penalty", "penalty_repeat", None),
)


def add_name(writer: GGUFWriter, name: str, strips_as_phi3: bool) -> None:
    name = os.fsencode(name).decode(errors="replace")
    if not (strips_as_phi3 and _PHI3.search(name)):
        name = _MODERN_BERT.sub(" ", _PHI3.sub(" ", name)) + " (Phi-3)" * strips_as_phi3
    writer.add_name(name)


def add_licence(writer: GGUFWriter, files: ModelFiles) -> None:
    """Write the licences that the front matter of the model card gives."""
    for key, values in licences_in(files).items():
        name, separator = _LICENCE_KEYS[key]
        writer.add_string(name, separator.join(values))


def licences_of(metadata: Mapping[str, str]) -> Licences:
    found = {
        # A line of a card's front matter that began with dashes would end it.
        key: [" ".join(each.split()) for each in metadata.get(name, "").split(separator) if each.strip()]
        for key, (name, separator) in _LICENCE_KEYS.items()
    }
    found["license_link"] = [quote(x, safe=":/?#&=%+@,") for x in found["license_link"] if is_web_address(x)]
    return {key: values for key, values in found.items() if values}


def add_sampling(writer: GGUFWriter, files: ModelFiles) -> None:
    """Write the generation config's settings, which llama.cpp takes in place of its own defaults."""
    config = Config.read(files, GENERATION_CONFIG)
    given = {key: value for key, value in config.fields.items() if value is not None}
    if given.get("do_sample") is False:
        given["temperature"] = 0.0
    for key, name, default in _SAMPLING:
        if (value := given.get(key, default if given.get("do_sample") else None)) is None:
            continue
        if not isinstance(value, int | float) or not abs(value) < 2**31:
            raise config.refusal(key, "a number")
        getattr(writer, f"add_sampling_{name}")(int(value) if key == "top_k" else float(value))
