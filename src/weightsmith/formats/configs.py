"""The files beside a model's weights: its config, its tokenizer and its generation settings."""

import json
import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from weightsmith.core.blob import Blob
from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.dtypes import DTYPES, DType, bits_of, is_float
from weightsmith.core.errors import InputError
from weightsmith.core.limits import MAX_HEADER_BYTES, check_limit
from weightsmith.formats.model import Model
from weightsmith.storage.hub_copies import MAIN_MODEL
from weightsmith.storage.tree import Tree

# In the order in which transformers looks for them.
WEIGHTS = (*MAIN_MODEL, "pytorch_model.bin", "pytorch_model.bin.index.json")
CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
SENTENCEPIECE, VOCABULARY, MERGES = "tokenizer.model", "vocab.json", "merges.txt"
_OTHER_SENTENCEPIECES = ("spiece.model", "sentencepiece.bpe.model", "spm.model")
VOCABULARIES = (TOKENIZER, SENTENCEPIECE, VOCABULARY, "vocab.txt", "tekken.json", *_OTHER_SENTENCEPIECES)
_SPECIAL_TOKENS, _TEMPLATE = "special_tokens_map.json", "chat_template.jinja"
MORE_TEMPLATES = "additional_chat_templates"
_PROCESSOR_TEMPLATE, ADDED_TOKENS = "chat_template.json", "added_tokens.json"
TEMPLATES = (_TEMPLATE, _PROCESSOR_TEMPLATE)
TOKENIZER_FILES = (*VOCABULARIES, MERGES, TOKENIZER_CONFIG, _SPECIAL_TOKENS, ADDED_TOKENS)
PREPROCESSOR, PROCESSOR = "preprocessor_config.json", "processor_config.json"
PROCESSOR_FILES = (PREPROCESSOR, PROCESSOR, "video_preprocessor_config.json")
DTYPE_KEYS = ("dtype", "torch_dtype")
QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")  # the last is MLX's
_LOCAL_PATH = re.compile(r"[/\\~.]|[A-Za-z]:")
_WITH_CONV1D = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")


@dataclass(frozen=True)
class ModelFiles:
    """The folder of a tree that describes a model. Its files are read and parsed here alone."""

    tree: Tree
    path: str = ""

    @staticmethod
    def beside(model: Model) -> "ModelFiles":
        return ModelFiles(model.tree, posixpath.dirname(model.path))

    def has(self, name: str) -> bool:
        return self.tree.has(posixpath.join(self.path, name))

    def blob(self, name: str) -> Blob:
        return self.tree.blob(posixpath.join(self.path, name))

    def label_of(self, name: str) -> str:
        return self.blob(name).label if self.has(name) else name

    def text(self, name: str) -> str:
        blob = self.blob(name)
        check_limit(blob.size, MAX_HEADER_BYTES, "size", blob.label)
        try:
            return blob.read_bytes().decode("utf-8-sig")
        except UnicodeError:
            raise InputError(f"{blob.label} is not UTF-8 text. The file is probably damaged.") from None

    def fields(self, name: str) -> dict[str, Any]:
        """Return the object in a JSON file, or an empty one if there is no such file."""
        try:
            fields = json.loads(self.text(name)) if self.has(name) else {}
        except (ValueError, RecursionError) as error:
            raise InputError(f"{self.label_of(name)} is not valid JSON: {error}.") from None
        if not isinstance(fields, dict):
            raise InputError(f"{self.label_of(name)} must hold a JSON object.")
        return fields

    def tokenizer_settings(self) -> dict[str, Any]:
        """As in transformers, the older map of special tokens outranks settings that list no added tokens."""
        settings = self.fields(TOKENIZER_CONFIG)
        return settings if "added_tokens_decoder" in settings else settings | self.fields(_SPECIAL_TOKENS)

    def template_files(self) -> list[str]:
        """Return the files that hold chat templates."""
        folder = posixpath.join(self.path, MORE_TEMPLATES)
        paths = map(posixpath.split, self.tree.paths())
        more = [f"{MORE_TEMPLATES}/{name}" for at, name in paths if at == folder and name.endswith(".jinja")]
        return [*filter(self.has, TEMPLATES), *more]

    def chat_template(self) -> Any:
        """Return a template, a list of named ones, or None. As in transformers, files outrank settings."""
        named = [
            {
                "name": "default" if path == _TEMPLATE else PurePosixPath(path).stem,
                "template": self.text(path),
            }
            for path in self.template_files()
            if path != _PROCESSOR_TEMPLATE
        ]
        inline = self.tokenizer_settings().get("chat_template")
        return named or inline or self.fields(_PROCESSOR_TEMPLATE).get("chat_template")

    def generation_setting(self, *keys: str) -> Any:
        """Return the first of these settings that the generation config gives, or else the config."""
        configs = self.fields(GENERATION_CONFIG), *reversed(text_parts(self.fields(CONFIG)))
        return next((each[key] for each in configs for key in keys if each.get(key) is not None), None)

    def stop_tokens(self) -> list[int]:
        """Return the tokens at which transformers stops generating."""
        ids = self.generation_setting("eos_token_id")
        return [] if ids is None else list(dict.fromkeys(ids)) if isinstance(ids, list) else [ids]


def objects_in(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the config and each object within it, at any depth."""
    pending: list[Any] = [config]
    while pending:
        if isinstance(value := pending.pop(), dict):
            yield value
            pending += value.values()
        elif isinstance(value, list):
            pending += value


def encode_config(config: dict[str, Any]) -> bytes:
    """Return a config as a new file, after taking out transformers' record of any local folder."""
    for part in objects_in(config):
        if _LOCAL_PATH.match(str(part.get("_name_or_path"))):
            del part["_name_or_path"]
    return json.dumps(config, indent=2).encode() + b"\n"


def text_parts(config: Mapping[str, Any]) -> list[Any]:
    """Return the config, preceded by that of its language model if that is one part of it."""
    return [each for each in (config.get("text_config"), config) if isinstance(each, Mapping)]


def text_setting(config: Mapping[str, Any], *keys: str) -> Any:
    return next((part[key] for part in text_parts(config) for key in keys if key in part), None)


def usual_dtype(checkpoint: Checkpoint, config: Mapping[str, Any]) -> DType:
    """Return the dtype that the config gives, or else that of the largest tensor that was not quantised."""
    declared = DTYPES.get(str(text_setting(config, *DTYPE_KEYS)))
    plain = sorted((each for each in checkpoint.values() if each.ndim), key=lambda each: -each.size)
    dtypes = (declared, *(each.dtype for each in plain), DTYPES["float32"])
    return next(each for each in dtypes if each is not None and is_float(each) and bits_of(each) >= 16)


def stores_inputs_first(config: Mapping[str, Any], name: str) -> bool:
    """Return whether a tensor belongs to transformers' Conv1D, whose weight is [inputs, outputs]."""
    layer = name.rpartition(".")[0].rpartition(".")[2]
    return config.get("model_type") in _WITH_CONV1D and layer.startswith(("c_", "q_attn"))
