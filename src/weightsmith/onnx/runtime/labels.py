"""Each sample's class: from the folder that it lies in, or from an npz's `labels`."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from weightsmith.core.dtypes import Array, is_integer
from weightsmith.core.errors import InputError
from weightsmith.core.notes import note
from weightsmith.core.units import plural, some_of
from weightsmith.evaluation.outputs import are_probabilities, looks_like_logits
from weightsmith.formats.configs import CONFIG
from weightsmith.formats.model import Model
from weightsmith.sources.pretrained import folders_around

LABELS = "labels"
UNCOUNTED = -1  # the label of a sample that does not count towards accuracy
_SPLITS = {"train", "val", "valid", "validation", "test"}


def class_output(outputs: Mapping[str, Any], samples: int) -> str | None:
    """Return the output that has a row of scores for each sample. One that is named as logits comes first."""
    rows = {name: each for name, each in outputs.items() if np.ndim(each) == 2 and len(each) == samples}
    names = [name for name, each in rows.items() if each.shape[1] > 1 and looks_like_logits(name, each)]
    return min(names, key=lambda name: not looks_like_logits(name, None), default=None)


def is_classifier(name: str, scores: Array, model: Model | None) -> bool:
    """Return whether an output surely has classes, where it might be an embedding."""
    return looks_like_logits(name, None) or are_probabilities(scores) or bool(_labels_of(model))


def class_folders(paths: Sequence[str]) -> list[str]:
    """Return each path's folder at the first depth where they differ, but for splits such as `train`."""
    folders = [path.split("/")[:-1] for path in paths]
    for depth in range(max(map(len, folders))):
        names = ["".join(each[depth : depth + 1]) for each in folders]
        if len(set(names)) > 1 and not set(map(str.lower, names)) <= _SPLITS:
            return names
    return ["".join(each[-1:]) for each in folders]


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
    labels = np.where(labels == -100, UNCOUNTED, labels)  # as torch's losses take it
    if labels.min() < UNCOUNTED or labels.max() >= classes:
        raise InputError(
            f"{label}: {LABELS!r} runs from {labels.min():g} to {labels.max():g}, and the model's classes "
            f"from 0 to {classes - 1:,}."
        )
    return labels.astype(np.int64).reshape(-1)


def classes_of(folders: Collection[str], classes: int, model: Model | None, label: str) -> dict[str, int]:
    """Return the class of each folder, by its name. Samples that all lie in one may have none."""
    tables = _by_name(_labels_of(model))
    known = {x: tables[0][x] or tables[1][_plain(x)] or tables[2][_plain(x)] for x in folders}
    if all(len(each) == 1 for each in known.values()):
        found, rule = {each: min(known[each]) for each in folders}, f"the labels in {CONFIG}"
    elif len(folders) == 1:
        return {}
    elif all(each.isascii() and each.isdecimal() and int(each) < classes for each in folders):
        found, rule = {each: int(each) for each in folders}, "their numbers"
        rule += ", and not in ImageFolder's order" * (sorted(found) != sorted(found, key=int))
    elif len(folders) == classes and not any(known[each] - {n} for n, each in enumerate(sorted(folders))):
        found, rule = {each: n for n, each in enumerate(sorted(folders))}, "their order, as in ImageFolder"
    else:
        odd = sorted(each for each in folders if len(known[each]) != 1)
        raise InputError(
            f"{label} has {plural(len(folders), 'folder')} of samples and the model {classes:,} classes, and "
            f"these folders name no one class of it: {some_of(odd)}. Name each by the model's label or by "
            "its number. If they are no classes, put the samples in one folder."
        )
    note(f"The folders of {label} were taken as classes, by {rule}.")
    return found


def _labels_of(model: Model | None) -> dict[int, str]:
    configs = (files.fields(CONFIG).get("id2label") for files in (folders_around(model) if model else ()))
    labels = next((each for each in configs if isinstance(each, dict)), {})
    return {int(number): str(text) for number, text in labels.items() if number.isdecimal()}


def _by_name(labels: Mapping[int, str]) -> list[defaultdict[str, set[int]]]:
    """Return the classes that a name may stand for: as it is, made plain, and as one of the synonyms."""
    tables = [defaultdict[str, set[int]](set) for _ in range(3)]
    for number, text in labels.items():
        for table, names in zip(tables, ([text], [_plain(text)], map(_plain, text.split(","))), strict=True):
            for name in names:
                table[name].add(number)
    return tables


def _plain(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", name.casefold()))
