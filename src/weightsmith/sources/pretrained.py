"""A model as it is published: its weights, with the config, tokenizer and settings that go with them."""

import posixpath
from dataclasses import dataclass, replace
from functools import cached_property

from weightsmith.core.blob import Blob, BytesBlob
from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.dtypes import DTYPES, DType
from weightsmith.core.errors import InputError
from weightsmith.core.notes import note
from weightsmith.core.wrappers import unwrapped
from weightsmith.formats.adapters.settings import ADAPTER_CONFIG
from weightsmith.formats.configs import CONFIG, WEIGHTS, ModelFiles
from weightsmith.formats.model import Model
from weightsmith.formats.table import GGUF
from weightsmith.sources.adapters import adapter_for, is_adapter, require_plain_model, settings_of
from weightsmith.sources.companions import Companions, companions_alone, is_weights
from weightsmith.sources.derived import derive
from weightsmith.sources.generators import pair_in
from weightsmith.sources.licences import card_for_result
from weightsmith.sources.source import Source
from weightsmith.storage.local import LocalTree
from weightsmith.storage.rules import Chunks


@dataclass(frozen=True)
class Pretrained:
    """All that an engine needs to run a model, and a container to hold it. `files` may lie in any tree."""

    label: str  # of the source that has the files
    model: Model
    files: ModelFiles
    skips_adapter: bool = False  # one lies beside the weights, and was not applied

    @staticmethod
    def of(source: Source, model: Model) -> "Pretrained":
        """Join a model to its config: beside it, at the top of the source, or beside the source's file."""
        places = [ModelFiles.beside(model), *folders_of(source)]
        return Pretrained(source.label, model, next((each for each in places if each.has(CONFIG)), places[0]))

    @property
    def has_config(self) -> bool:
        return self.files.has(CONFIG)

    def or_files_of(self, other: "Pretrained | None") -> "Pretrained":
        """Return this model, with the config and tokenizer of the `other` if it has none."""
        borrows = other and other.has_config and not self.has_config
        return replace(other, model=self.model) if other and borrows else self

    def companions(self) -> dict[str, Chunks]:
        """Return what a new folder gets: the config, the tokenizer, any code and the licence."""
        return {name: blob.chunks() for name, blob in self.companion_blobs().items()}

    def companion_blobs(self) -> dict[str, Blob]:
        card = card_for_result(self.files) if self.has_config else {}
        return {name: BytesBlob(name, text) for name, text in card.items()} | {
            posixpath.relpath(path, self.files.path or "."): self.files.tree.blob(path)
            for path in self._sorted_out.kept
            if not is_weights(path) and posixpath.basename(path) != ADAPTER_CONFIG
        }

    def note_left(self) -> None:
        """Note the files that are neither among the `companions` nor weights."""
        left = {path: why for path, why in self._sorted_out.left.items() if not is_weights(path)}
        Companions(self._sorted_out.kept, left).note_left()

    @cached_property
    def _sorted_out(self) -> Companions:
        paths = self.files.tree.paths() if self.has_config else []
        return companions_alone(self.files.tree, paths, self.files.path, has_card=False)


def open_pretrained(
    source: Source,
    member: str | None = None,
    *,
    to_run: bool = True,
    pairs: bool = False,
    dequantize: bool = True,
    dtype: DType | None = DTYPES["float32"],
    keeps_names: bool = False,
) -> Pretrained:
    """Return the source's model as it computes, with its codes as floats and any adapter merged.

    What changes is rounded once, to `dtype` or else to its own. Of several checkpoints, a model that is
    `to_run` is the one that transformers would load. With `pairs`, an ONNX encoder and decoder are one model.
    Unless it `keeps_names`, a model that is to run loses the wrappers that training put into them.
    """
    if pairs and (pair := pair_in(source, member)):
        return Pretrained.of(source, pair)
    adapter = adapter_for(source, member)
    model = source.model(member, usual=WEIGHTS if to_run or adapter else ())
    if (to_run or adapter) and (own := settings_of(model)):
        raise InputError(
            f"{source.label} is an adapter, and no whole model. Name its base, "
            f"{own.facts.base or 'which it does not give'}, as the source, and this as --adapter (in "
            "Python, adapter=)."
        )
    if model.format is GGUF and to_run:
        if adapter:
            raise InputError(f"An adapter is for a torch model, and {model.label} is GGUF. Give its folder.")
        return Pretrained.of(source, model)
    if adapter or (to_run and not keeps_names):
        require_plain_model(model.checkpoint, source.label)
    has_one_beside = not is_adapter(model) and ModelFiles.beside(model).has(ADAPTER_CONFIG)
    if skips_adapter := has_one_beside and bool(source.adapter or not adapter):
        note(f"The adapter that lies beside {model.label} was not applied.")
    if adapter and model.format.has_graph:
        raise InputError(
            f"An adapter is for a torch model, and {model.label} is ONNX. Merge it, and then export."
        )
    if adapter or (dequantize and not model.format.has_graph and model.format is not GGUF):
        files = Pretrained.of(source, model).files
        model = derive(model, files, adapter, dequantize=dequantize, dtype=dtype, keeps_float64=to_run)
    if to_run and not keeps_names and not model.format.has_graph:
        model = _without_wrappers(model)
    return replace(Pretrained.of(source, model), skips_adapter=skips_adapter)


def _without_wrappers(model: Model) -> Model:
    own = model.checkpoint
    plain, found = unwrapped(own)
    if not found or len(set(plain.values())) < len(own):
        return model
    aliases = {plain[alias]: plain[first] for alias, first in own.aliases.items()}
    return replace(model, checkpoint=Checkpoint({plain[n]: own[n] for n in own}, own.metadata, aliases))


def folders_of(source: Source) -> list[ModelFiles]:
    """Return the top of a source, and if it is one local file, the folder that it lies in."""
    around = [LocalTree(source.local.parent)] if source.entry and source.local else []
    return [ModelFiles(tree) for tree in (source.tree, *around)]


def folders_around(graph: Model) -> list[ModelFiles]:
    """Return where an ONNX model's configs may lie: beside it, or as on the Hub, above `onnx/`."""
    folders = [ModelFiles.beside(graph), ModelFiles(graph.tree)]
    if (local := graph.tree.local_path(graph.path)) and local.absolute().parent.name == "onnx":
        folders.append(ModelFiles(LocalTree(local.absolute().parents[1])))
    return folders


def note_unused_trust(trust_remote_code: bool, runs_on_text: bool) -> None:
    if trust_remote_code and not runs_on_text:
        note("--trust-remote-code was not used: no transformers model was run.")
