"""Building a transformers model from any source, with its weights going straight into memory."""

import posixpath
import re
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from weightsmith.core.checkpoint import load_all
from weightsmith.core.dtypes import DTYPES
from weightsmith.core.errors import InputError, UsageError
from weightsmith.core.extras import require_extra
from weightsmith.core.units import some_of
from weightsmith.formats.configs import CONFIG, GENERATION_CONFIG, VOCABULARIES, ModelFiles
from weightsmith.sources.adapters import adapter_for
from weightsmith.sources.derived import is_widened
from weightsmith.sources.pretrained import Pretrained, folders_of, open_pretrained
from weightsmith.sources.source import open_source
from weightsmith.storage.local import LocalTree
from weightsmith.storage.locations import Location
from weightsmith.storage.outputs import Output
from weightsmith.torch.errors import explained, quietly
from weightsmith.torch.tensors import to_torch

# Published encoders often lack these: a pooler that was never trained, and what only training uses.
_SELDOM_SAVED = re.compile(r"(^|\.)(pooler\..+|masked_spec_embed|mask_token|num_batches_tracked)$")


def from_pretrained(
    src: Location,
    *,
    model_class: Any = None,
    config: Any = None,
    member: str | None = None,
    base: Location | None = None,
    adapter: Location | None = None,
    any_base: bool = False,
    trust_remote_code: bool = False,
    threads: int | None = None,
    **options: Any,
) -> Any:
    """Load the transformers model in an archive, or in any other source. No weights are written to disk.

    The config is the one with the weights, unless `config` is another, or a source that has one. The class
    is the one that it names, unless `model_class` gives another, such as `AutoModel`. `options`, such as
    `dtype`, go to transformers. Code that comes with the model runs only with `trust_remote_code`.
    A missing weight is an error, unless it is in the new head of a `model_class`, or `output_loading_info`.

    An `adapter`, or else one in the model's folder, is merged in, and rounded once to that `dtype`.
    Without one, the model is float32 if the base's dtype would lose over a tenth of the update.
    """
    if model_class is not None and not isinstance(model_class, type):
        raise UsageError(f"model_class is a class, such as transformers.AutoModel, not {model_class!r}.")
    source = open_source(src, base, adapter, any_base)
    member = posixpath.join(options.pop("subfolder", None) or "", member or "") or None
    dtype = DTYPES.get(str(options.get("dtype", options.get("torch_dtype"))).removeprefix("torch."))
    has_adapter = adapter_for(source, member) is not None
    own = open_pretrained(source, member, dequantize=has_adapter, dtype=dtype)
    if is_widened(own.model):
        options["dtype"] = "float32"
    if own.skips_adapter:
        warnings.warn(f"The adapter that lies beside {own.model.label} was not applied.", stacklevel=2)
    if attention := getattr(config, "_attn_implementation", None):  # which a config's file leaves out
        options.setdefault("attn_implementation", attention)
    wants_info = options.pop("output_loading_info", False)
    with _with_config(own, config) as pretrained, builder_for(pretrained, trust_remote_code) as builder:
        model, info = builder.build(model_class, threads=threads, output_loading_info=True, **options)
    if not wants_info and (lacking := _lacking(model, info["missing_keys"], model_class is not None)):
        raise InputError(
            f"{own.model.label} lacks weights that {type(model).__name__} needs, and they would be random: "
            f"{some_of(lacking)}. Check the config, rename the tensors with `weightsmith convert`, or give "
            "another model_class. To train them, pass output_loading_info=True, which lists them."
        )
    model.name_or_path = model.config.name_or_path = source.label
    return (model, info) if wants_info else model


def _lacking(model: Any, missing: Iterable[str], is_chosen: bool) -> list[str]:
    """Return the missing weights that should be there. A class that the user chose may bring a new head."""
    is_own = not is_chosen or type(model).__name__ in (model.config.architectures or ())
    trunk = "" if is_own or model.base_model is model else f"{model.base_model_prefix}."
    return sorted(name for name in missing if name.startswith(trunk) and not _SELDOM_SAVED.search(name))


@contextmanager
def _with_config(own: Pretrained, config: Any) -> Iterator[Pretrained]:
    """Yield the model under the caller's config, which is an object, a source that has one, or None."""
    if hasattr(config, "save_pretrained"):
        with tempfile.TemporaryDirectory(prefix="weightsmith-") as folder:
            if own.has_config:  # for its generation config, and any code
                Output(Path(folder)).write_folder(own.companions())
            config.save_pretrained(folder)
            yield Pretrained("the given config", own.model, ModelFiles(LocalTree(Path(folder))))
        return
    source = None if config is None else open_source(config)
    label, places = (source.label, folders_of(source)) if source else (own.label, [own.files])
    if not (files := next((each for each in places if each.has(CONFIG)), None)):
        raise InputError(
            f"{label} has no {CONFIG} in it or beside it. Pack the model's whole folder, or give "
            "`config`, a source that has one."
        )
    yield Pretrained(label, own.model, files)


@dataclass(frozen=True)
class ModelBuilder:
    """Makes transformers' objects for a model whose small files lie in a local `folder`."""

    pretrained: Pretrained
    folder: Path
    trust_remote_code: bool

    @property
    def label(self) -> str:
        return self.pretrained.label

    def tokenizer(self) -> Any:
        import transformers

        failure = explained(
            f"The tokenizer of {self.label} cannot be loaded", "Keep its files with the config."
        )
        with failure, quietly():
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                self.folder, trust_remote_code=self.trust_remote_code
            )
        # With no vocabulary, transformers makes one of the special tokens alone. ByT5's class needs none.
        own = list(tokenizer.vocab_files_names.values())
        if own and not any(map(self.pretrained.files.has, (*own, *VOCABULARIES))):
            raise InputError(f"{self.label} has no {' or '.join(own)}. Copy in its tokenizer's files.")
        return tokenizer

    def describe(self, kind: Any = None, **options: Any) -> tuple[Any, Any, dict[str, Any]]:
        """Return the config, the concrete class, and those of the options that are not the config's."""
        import transformers

        with explained(f"The config of {self.label} cannot be read", f"Check its {CONFIG}."):
            own_code = self._own_code()
            config, options = transformers.AutoConfig.from_pretrained(
                self.folder, trust_remote_code=self.trust_remote_code, return_unused_kwargs=True, **options
            )
            if (self.folder / GENERATION_CONFIG).is_file() and "generation_config" not in options:
                options["generation_config"] = transformers.GenerationConfig.from_pretrained(self.folder)
            return config, self._class_for(config, kind, own_code), options

    def build(
        self,
        kind: Any = None,
        *,
        threads: int | None = None,
        state: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Any:
        """Return what transformers' `from_pretrained` would. `state` stands in for the weights' values."""
        weights = self.pretrained.model
        config, kind, options = self.describe(kind, **options)
        options.pop("name_or_path", None)
        # Left to itself, transformers downloads kernels for a model on a GPU, and fails if it is offline.
        options.setdefault("use_kernels", "kernel_config" in options)
        state = state or load_all(weights.checkpoint, threads, to_torch)
        with explained(
            f"{weights.label} cannot be loaded", f"Check that it fits the config of {self.label}."
        ):
            return kind.from_pretrained(None, config=config, state_dict=state, **options)

    def require_own_class(self) -> None:
        """Refuse a model whose class is in code that may not run, for a job that no stand-in would serve."""
        import transformers

        declared = self.pretrained.files.fields(CONFIG)
        is_built_in = all(hasattr(transformers, name) for name in declared.get("architectures") or ())
        if declared.get("auto_map") and not (is_built_in or self.trust_remote_code):
            raise self._untrusted()

    def _own_code(self) -> Mapping[str, str]:
        """Return the classes that the model brings and may run, by the auto class that each stands for."""
        import transformers

        declared = self.pretrained.files.fields(CONFIG)
        own_code: Mapping[str, str] = declared.get("auto_map") or {}
        if self.trust_remote_code:
            return own_code
        # A model that has joined transformers often keeps its old `auto_map`.
        if own_code and declared.get("model_type") not in transformers.CONFIG_MAPPING:
            raise self._untrusted()
        return {}

    def _untrusted(self) -> InputError:
        return InputError(
            f"{self.label} is defined by Python code of its own, which is not run unless you ask. Read "
            "that code, and if you trust it, add --trust-remote-code (in Python, trust_remote_code=True)."
        )

    def _class_for(self, config: Any, wanted: Any, own_code: Mapping[str, str]) -> Any:
        """Return a concrete class, since the auto classes load only from files."""
        import transformers
        from transformers.dynamic_module_utils import get_class_from_dynamic_module
        from transformers.models.auto.auto_factory import _get_model_class

        def is_model(kind: object) -> bool:
            return isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)

        if is_model(wanted):
            return wanted
        if wanted is None:
            architecture = next(iter(config.architectures or ()), "")
            brought = [name for name in own_code.values() if str(name).endswith(f".{architecture}")]
            if brought:
                return get_class_from_dynamic_module(brought[0], self.folder)
            if is_model(named := getattr(transformers, architecture, None)):
                return named
        auto = wanted or transformers.AutoModel
        if auto.__name__ in own_code:
            return get_class_from_dynamic_module(own_code[auto.__name__], self.folder)
        if type(config) not in auto._model_mapping:
            raise InputError(f"{self.label} is a {config.model_type} model, which {auto.__name__} cannot be.")
        return _get_model_class(config, auto._model_mapping)  # type: ignore[no-untyped-call,unused-ignore]


@contextmanager
def builder_for(pretrained: Pretrained, trust_remote_code: bool = False) -> Iterator[ModelBuilder]:
    """Yield a builder. Small files that lie in an archive or on the Hub are copied out meanwhile."""
    require_extra("torch", "Building a transformers model", "transformers")
    tree, folder = pretrained.files.tree, pretrained.files.path
    if isinstance(tree, LocalTree) and (config := tree.local_path(posixpath.join(folder, CONFIG))):
        yield ModelBuilder(pretrained, config.parent, trust_remote_code)
        return
    with tempfile.TemporaryDirectory(prefix="weightsmith-") as scratch:
        copy = Path(scratch, "model")
        Output(copy).write_folder(pretrained.companions())
        yield ModelBuilder(pretrained, copy, trust_remote_code)
