"""Each sample's class: from the folder that it lies in, or from an npz's `labels`."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from weightsmith.core.dtypes import Array, is_integer
from weightsmith.core.errors import InputError
from weightsmith.core.notes import note
from weightsmith.core.units import plural, some_of
from weightsmith.evaluation.outputs import looks_like_logits
from weightsmith.formats.configs import CONFIG
from weightsmith.formats.model import Model
from weightsmith.sources.pretrained import folders_around

LABELS = "labels"


def class_output(outputs: Mapping[str, Any], samples: int) -> str | None:
    """Return the first output that has a row of scores for each sample."""
    rows = {name: each for name, each in outputs.items() if np.ndim(each) == 2 and len(each) == samples}
    return next((name for name, x in rows.items() if x.shape[1] > 1 and looks_like_logits(name, x)), None)


def classes_in(labels: Array, count: int, classes: int, label: str) -> Array:
    """Return an npz's labels as the numbers of classes."""
    if labels.shape == (count, classes) and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)
    is_whole = is_integer(labels.dtype) or (labels == np.round(labels)).all()
    if labels.shape not in ((count,), (count, 1)) or not is_whole:
        raise InputError(
            f"{label}: {LABELS!r} is {labels.dtype} {list(labels.shape)}. Give a whole number or a one-hot "
            f"row for each of its {plural(count, 'sample')}, or leave that array out."
        )
    if labels.min() < 0 or labels.max() >= classes:
        raise InputError(
            f"{label}: {LABELS!r} runs from {labels.min():g} to {labels.max():g}, and the model's classes "
            f"from 0 to {classes - 1:,}."
        )
    return labels.astype(np.int64).reshape(-1)


def classes_of(folders: Collection[str], classes: int, model: Model | None, label: str) -> dict[str, int]:
    """Return the class of each folder, by its name. Samples that all lie in one may have none."""
    known = _labelled(model)
    if all(len(known[_plain(each)]) == 1 for each in folders):
        found, rule = {each: min(known[_plain(each)]) for each in folders}, f"the labels in {CONFIG}"
    elif len(folders) == 1:
        return {}
    elif all(each.isascii() and each.isdecimal() and int(each) < classes for each in folders):
        found, rule = {each: int(each) for each in folders}, "their numbers"
    elif len(folders) == classes and not any(
        known[_plain(each)] - {n} for n, each in enumerate(sorted(folders))
    ):
        found, rule = {each: n for n, each in enumerate(sorted(folders))}, "their order, as in ImageFolder"
    else:
        odd = sorted(each for each in folders if len(known[_plain(each)]) != 1)
        raise InputError(
            f"{label} has {plural(len(folders), 'folder')} of samples and the model {classes:,} classes, and "
            f"these folders name no one class of it: {some_of(odd)}. Name each by the model's label or by "
            "its number. If they are no classes, put the samples in one folder."
        )
    note(f"The folders of {label} were taken as classes, by {rule}.")
    return found


def _labelled(model: Model | None) -> defaultdict[str, set[int]]:
    """Return the classes that each name may stand for. A whole label outranks the synonyms in others."""
    configs = (files.fields(CONFIG).get("id2label") for files in (folders_around(model) if model else ()))
    labels = next((each for each in configs if isinstance(each, dict)), {})
    whole, synonyms = defaultdict[str, set[int]](set), defaultdict[str, set[int]](set)
    for number, text in labels.items():
        for table, names in ((whole, [str(text)]), (synonyms, str(text).split(","))):
            for name in names if number.isdecimal() else ():
                table[_plain(name)].add(int(number))
    return synonyms | whole


def _plain(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", name.casefold()))
