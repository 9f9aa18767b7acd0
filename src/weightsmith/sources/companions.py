"""The one rule for which files beside the weights go into a derived model, which is often published.

It names what a model needs to load, to resume training and to be licensed. All else stays behind, since
no list of secrets could be complete.
"""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from weightsmith.core.notes import note
from weightsmith.core.shard_names import is_index_name
from weightsmith.core.units import some_of
from weightsmith.formats.model import Model
from weightsmith.formats.model_card import CARD, is_licence_card
from weightsmith.formats.sentence_modules import MODULES
from weightsmith.formats.table import WEIGHT_SUFFIXES
from weightsmith.sources.copies import is_copy
from weightsmith.sources.discovery import is_hidden
from weightsmith.sources.folders import is_training_state
from weightsmith.storage.rules import ARCHIVE_SUFFIX
from weightsmith.storage.tree import Tree, folders_above

_CONFIG = re.compile(
    r"((generation|adapter|tokenizer|(\w+_)?(pre)?processor|feature_extractor|scheduler|sentence_\w+|router"
    r"|(hf_)?quant\w*|model|open_clip|genai|ort|fsdp)_)?config(_sentence_transformers)?\.json"
    r"|(params|modules|(modular_)?model_index|configuration)\.json"
    r"|((model_)?config|hyperparams)\.(ya?ml|pbtxt)"
)
_TOKENIZER = re.compile(
    r"(\w+_)?(tokenizer|vocab(ulary)?|merges|labels?|id2label|class(es|_names))([_-]\w+)?\.(json|txt)"
    r"|(special_tokens_map|added_tokens|chat_template|tekken|normalizer|emoji|byte_maps|alphabet"
    r"|word_shape|word_pronunciation)\.json|dict(\.\w+)?\.txt"
    r"|.+\.(model(\.v\d\w*)?|spm|tiktoken|bpe|codes|tokenizer|vocab|jinja)"
)
_CODE = re.compile(r"(modell?ing|configuration|tokenization|(\w+_)?processing|feature_extraction)(_\w+)?\.py")
_TERMS, _PROSE = r"(LICEN[CS]ES?|COPYING|NOTICES?|USE_POLICY)", r"(?i:\.(txt|md|rst|pdf|html))"
# Among other words it counts only in capitals, as license_plates.txt is no licence.
_LICENCE = re.compile(
    rf"(?!.*(?i:key|secret|token))(adapter-(\d+-)?)?((?i:(third[_-]party[_-])?{_TERMS}){_PROSE}?"
    rf"|([\w -]+[ _-])?{_TERMS}([ _-][^\W_]+|\.[A-Z\d][^\W_]*)*{_PROSE}?"
    rf"|(?i:licen[cs]es)[/-][\w.+-]+{_PROSE})"
)
_CARD = CARD.lower()
# DeepSpeed's and Megatron's pointers to their last step, and accelerate's further state.
_RESUMING = re.compile(
    r"latest|zero_to_fp32\.py|latest_checkpointed_iteration\.txt|custom_checkpoint_\d+\.pkl"
    r"|(sampler|dl_state_dict)(_\d+)?\.bin"
)
_SUBFOLDER = re.compile(r"(\w+_)?(tokenizer|processor)(_\d+)?|additional_chat_templates|licen[cs]es")
_PIPELINES = (MODULES, "model_index.json")  # these name a folder for each module of the model
_WEIGHTS = (
    *WEIGHT_SUFFIXES,
    *(ARCHIVE_SUFFIX, ".h5", ".msgpack", ".ot", ".tflite", ".onnx_data", ".onnx.data"),
)
_QUOTED = re.compile(r"""["']([\w.-]+)(?=["'])""")
_IMPORTED = re.compile(r"(?:from\s+\.?|import\s+)(\w+)")
_PICKLED_TOKEN = re.compile(r"hub_token(q.|r....|\x94)[X\x8c]", re.DOTALL)  # a string follows, and not None
_HUB_BLOB = re.compile(r"[0-9a-f]{40,64}")
_MOST_READ = 1 << 22  # bytes of a config, of code or of a trainer's arguments
_MOST_NAMED = 20

_HIDDEN = "hidden"
_UNNEEDED = "not known to be needed to load, resume or license the model"
_LINK = "links that lead out of the folder"
_COPY = "the same weights, unchanged"
_OTHER = "other weights or training state"
_BASE_CARD = "the card of another model, but for any licence that it names"
_TOKEN = "holding a Hub token"


@dataclass(frozen=True)
class Companions:
    kept: list[str]  # by their paths in the tree, without the model's own files
    left: dict[str, str]  # why each other file stays behind

    def note_left(self) -> None:
        """Note what stays behind for each reason. A folder that does so whole is named once."""
        by_reason = defaultdict(list)
        for path, reason in self.left.items():
            by_reason[reason].append(path)
        for reason, paths in by_reason.items():
            note(f"Left behind, as {reason}: {_named(paths, self.kept)}.")


def companions_in_kind(
    tree: Tree, paths: Collection[str], changed: Sequence[Model], models: Sequence[Model], *, has_card: bool
) -> Companions:
    """Sort out the files of a folder that is written again with some of its `models` changed.

    Its training state and its other checkpoints go too, unless they repeat the weights that were changed.
    """
    own = {path for model in changed for path in model.storages}
    verdicts: dict[str, str | None] = {}
    resumable = {posixpath.dirname(path) for path in paths if _is_state(path)}
    resumable -= {posixpath.dirname(model.path) for model in changed}
    copies: list[str] = []  # the folders of checkpoints that cannot resume without those weights
    for model in models:
        has_weights = bool(model.checkpoint) or model.path.lower().endswith(WEIGHT_SUFFIXES)
        if not has_weights or not tree.has(model.path) or model.path in own:
            continue
        if not own.isdisjoint(model.storages):  # one of its shards was named, or it shares a data file
            verdicts |= dict.fromkeys(model.storages.keys() - own)
            continue
        reason = _barred(tree, model.path, own)
        if not reason and not _is_state(model.path) and any(is_copy(model, each) for each in changed):
            reason = _COPY
            copies += [f"{folder}/" for folder in resumable & {posixpath.dirname(model.path)}]
        verdicts |= dict.fromkeys(model.storages, reason)
    for path in filter(_is_state, set(paths) - own - verdicts.keys()):
        verdicts[path] = _barred(tree, path, own)
    verdicts |= {path: _COPY for path in paths if path.startswith(tuple(copies)) and path not in own}
    return _sorted_out(tree, paths, "", own, verdicts, has_card)


def companions_alone(
    tree: Tree, paths: Collection[str], folder: str, own: Collection[str] = (), *, has_card: bool
) -> Companions:
    """Sort out the files for one model, stored in `own`, in a new form. No other checkpoint goes.

    Only the files in and below its `folder` count.
    """
    below = [path for path in paths if folder in folders_above(path)]
    return _sorted_out(tree, below, folder, own, {}, has_card)


def note_hidden(paths: Collection[str]) -> None:
    """Note the hidden files of a lossless archive, which alone keeps them."""
    if hidden := list(filter(is_hidden, paths)):
        names = _named(hidden, [path for path in paths if not is_hidden(path)])
        note(f"Hidden files were packed too, so look at them before you share the archive: {names}.")


def is_weights(path: str) -> bool:
    """Say whether the name is that of weights or of their index, in any framework."""
    return path.lower().endswith(_WEIGHTS) or is_index_name(path)


def _sorted_out(
    tree: Tree,
    paths: Collection[str],
    top: str,
    own: Collection[str],
    verdicts: dict[str, str | None],
    has_card: bool,
) -> Companions:
    """`verdicts` has the files that are settled: None for one that goes, or else why it stays."""
    weights = [*own, *(path for path, reason in verdicts.items() if reason is None)]
    homes = {top, *(folder for path in weights for folder in folders_above(path))}
    stems = {stem for path in weights for stem in (path, posixpath.splitext(path)[0])}
    names: defaultdict[str, list[str]] = defaultdict(list)
    for path in paths:
        if path not in own and path not in verdicts:
            names[posixpath.dirname(path)].append(posixpath.basename(path))
    modules: set[str] = set()
    for folder in sorted(names):  # a folder comes after the one whose config may name it
        here = {name: posixpath.join(folder, name) for name in names[folder]}
        barred = {name: reason for name, path in here.items() if (reason := _barred(tree, path, own))}
        above, last = posixpath.split(folder)
        needed: set[str] = set()
        if folder in homes or folder in modules or (above in homes and _SUBFOLDER.fullmatch(last.lower())):
            needed = _needed(tree, {name: here[name] for name in here.keys() - barred}, stems)
        for name in needed.intersection(_PIPELINES):
            modules.update(posixpath.join(folder, each) for each in _QUOTED.findall(_text(tree, here[name])))
        for name, path in here.items():
            is_module = folder in modules and folder not in homes and is_weights(name)
            if name in barred or not (name in needed or is_module):
                verdicts[path] = barred.get(
                    name, _OTHER if is_weights(name) or _is_state(name) else _UNNEEDED
                )
            else:
                is_stale = name.lower() == _CARD and not (has_card or is_licence_card(_text(tree, path)))
                verdicts[path] = _BASE_CARD if is_stale else None
    return Companions(
        [path for path in sorted(verdicts) if verdicts[path] is None],
        {path: reason for path, reason in sorted(verdicts.items()) if reason},
    )


def is_licence(path: str) -> bool:
    """The path is from the model's folder."""
    return bool(_LICENCE.fullmatch(path))


def _needed(tree: Tree, paths: dict[str, str], stems: Collection[str]) -> set[str]:
    """Return the files of one folder that have a known name, and those that their configs and code name."""

    def is_known(name: str) -> bool:
        stem, suffix = posixpath.splitext(paths[name])
        is_sidecar = stem in stems and suffix in (".json", ".yaml")  # as voice.onnx.json is
        if name.lower() in ("config.yaml", "config.yml") and "config.json" in paths:
            return False  # it is then a training script's, and may hold keys
        if is_licence(name) or is_licence("/".join(paths[name].split("/")[-2:])):
            return True
        kinds = _CONFIG, _TOKENIZER, _CODE
        return is_sidecar or name.lower() == _CARD or any(kind.fullmatch(name.lower()) for kind in kinds)

    needed = {name for name in paths if is_known(name) and not is_weights(name)}
    pending = list(needed)
    while pending:
        name = pending.pop()
        if name.endswith(".py") or (name.endswith(".json") and _CONFIG.fullmatch(name)):
            named = set(_references(_text(tree, paths[name]))).intersection(paths) - needed
            pending += (found := [each for each in named if not is_weights(each)])
            needed.update(found)
    return needed


def _references(text: str) -> Iterator[str]:
    """Yield the file names in quotes, the modules of classes such as "modeling.Net", and those imported."""
    for quoted in _QUOTED.findall(text):
        if re.fullmatch(r"\w+\.[A-Z]\w*", quoted := quoted.rpartition("--")[2]):
            yield quoted.partition(".")[0] + ".py"
        elif "." in quoted:
            yield quoted
    yield from (f"{module}.py" for module in _IMPORTED.findall(text))


def _barred(tree: Tree, path: str, own: Iterable[str]) -> str | None:
    """Return why a file stays behind whatever it is."""
    if is_hidden(path):
        return _HIDDEN
    if "wandb" in path.split("/")[:-1]:  # which copies configs and checkpoints in among its records
        return _UNNEEDED
    if _is_stray_link(tree, path, own):
        return _LINK
    is_arguments = posixpath.basename(path) == "training_args.bin"
    return _TOKEN if is_arguments and _PICKLED_TOKEN.search(_text(tree, path)) else None


def _is_stray_link(tree: Tree, path: str, own: Iterable[str]) -> bool:
    """Models often share files by links, into the Hub's cache or to a visible file of the same name."""
    if not tree.leads_outside(path, "") or (link := tree.local_path(path)) is None:
        return False
    folder = posixpath.dirname(path)
    if tree.leads_outside(folder, "") and folder not in map(posixpath.dirname, own):
        return True
    route = os.path.relpath(os.path.realpath(link), os.path.realpath(link.parent)).split(os.sep)
    if "blobs" in route and _HUB_BLOB.fullmatch(route[-1]):
        return False
    return route[-1] != link.name or any(part != os.pardir and is_hidden(part) for part in route)


def _is_state(path: str) -> bool:
    if _RESUMING.fullmatch(posixpath.basename(path)):
        return True
    return is_training_state(path) and (is_weights(path) or path.endswith((".json", ".pkl")))


def _text(tree: Tree, path: str) -> str:
    return tree.blob(path).head(_MOST_READ).decode("latin-1")


def _named(paths: Iterable[str], others: Iterable[str]) -> str:
    """Return the paths for a note, each as its outermost folder that holds none of the `others`."""
    mixed = {"", *(folder for path in others for folder in folders_above(path))}
    names = (next((f"{each}/" for each in folders_above(path) if each not in mixed), path) for path in paths)
    return some_of(list(dict.fromkeys(names)), _MOST_NAMED)
