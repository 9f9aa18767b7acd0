"""The tokens of the tokenizer that transformers loads from a model's folder, read without transformers."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from weightsmith.core.errors import InputError
from weightsmith.formats.configs import (
    ADDED_TOKENS,
    CONFIG,
    MERGES,
    SENTENCEPIECE,
    TOKENIZER,
    VOCABULARY,
    ModelFiles,
)
from weightsmith.formats.sentencepiece_model import CONTROL, USER_DEFINED, SentencePieceModel

GENERIC = "TokenizersBackend"  # the class that takes tokenizer.json as it is
_OTHER_GENERIC_NAMES = ("PreTrainedTokenizer", "PythonBackend", "MistralCommonBackend", "BloomTokenizer")
_CLASS_OF_MODEL = {
    "gpt2": "GPT2Tokenizer",
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_moe"), "Qwen2Tokenizer"),
    "qwen3_5_text": "Qwen3_5Tokenizer",
    **dict.fromkeys(("gemma2", "gemma3", "gemma3_text"), "GemmaTokenizer"),
}
# For these, transformers does not trust the class that the files name.
_FORCED_CLASSES = {
    "qwen2": "Qwen2Tokenizer",
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"), "Qwen3_5Tokenizer"),
    **dict.fromkeys(("mistral", "mistral3", "ministral3", "mixtral", "phi3"), GENERIC),
    **dict.fromkeys(("granite", "granitemoe", "granitemoeshared", "granitemoehybrid"), GENERIC),
}
_QWEN = dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>")
_LLAMA = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
    "Qwen2Tokenizer": _QWEN,
    "Qwen3_5Tokenizer": _QWEN,
    "GemmaTokenizer": {f"{role}_token": f"<{role}>" for role in ("bos", "eos", "unk", "pad", "mask")},
    "LlamaTokenizer": _LLAMA,
    "CodeLlamaTokenizer": _LLAMA
    | {"prefix_token": "▁<PRE>", "middle_token": "▁<MID>", "suffix_token": "▁<SUF>", "eot_token": "▁<EOT>"}
    | {"add_bos_token": True},
}
BYTE_LEVEL_CLASSES = ("GPT2Tokenizer", "Qwen2Tokenizer", "Qwen3_5Tokenizer")
SENTENCEPIECE_CLASSES = ("LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer")
# In the order in which those that are new get their ids.
_ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))

Token = dict[str, Any]  # as tokenizer.json lists an added one: its id, its content and its options


@dataclass(frozen=True)
class TokenizerFiles:
    """Each file is read once, when it is first needed."""

    files: ModelFiles

    @cached_property
    def saved(self) -> dict[str, Any]:
        """The fields of tokenizer.json."""
        return self.files.fields(TOKENIZER)

    @cached_property
    def named_class(self) -> str | None:
        name = self._own_settings.get("tokenizer_class") or self.files.fields(CONFIG).get("tokenizer_class")
        name = name and str(name).removesuffix("Fast")
        return GENERIC if name in _OTHER_GENERIC_NAMES else name

    @property
    def has_own_code(self) -> bool:
        return bool(self._own_settings.get("auto_map"))

    @cached_property
    def loaded_class(self) -> str:
        """The class that AutoTokenizer picks. All but the generic one have rules and tokens of their own."""
        named, forced = self.named_class, None if self.has_own_code else _FORCED_CLASSES.get(self._model_type)
        is_byte_level = "ByteLevel" in str([self.saved.get(key) for key in ("pre_tokenizer", "decoder")])
        if forced and (forced != GENERIC or self.saved):
            return forced
        if named == "LlamaTokenizer" and is_byte_level:
            return GENERIC
        return named or _CLASS_OF_MODEL.get(self._model_type, GENERIC)

    @cached_property
    def settings(self) -> dict[str, Any]:
        return _DEFAULTS.get(self.loaded_class, {}) | self._own_settings

    @cached_property
    def source(self) -> str | None:
        """The name of the file that has the vocabulary."""
        older = (SENTENCEPIECE, VOCABULARY)[:: -1 if self.loaded_class in BYTE_LEVEL_CLASSES else 1]
        return next(filter(self.files.has, (TOKENIZER, *older)), None)

    @property
    def label(self) -> str:
        return self.files.label_of(self.source or TOKENIZER)

    @cached_property
    def sentencepiece(self) -> SentencePieceModel | None:
        is_source = self.source == SENTENCEPIECE
        return SentencePieceModel.read(self.files.blob(SENTENCEPIECE)) if is_source else None

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        """The id of each token that was learnt."""
        if self.sentencepiece:
            return {text: id for id, text in enumerate(self.sentencepiece.pieces)}
        if self.source == VOCABULARY:
            return self.files.fields(VOCABULARY)
        found = (self.saved.get("model") or {}).get("vocab") or {}
        return {text: id for id, (text, _) in enumerate(found)} if isinstance(found, list) else found

    @cached_property
    def merges(self) -> list[tuple[str, ...]]:
        """The pairs of a BPE, in the order in which they merge. A SentencePiece model has scores instead."""
        if self.source == VOCABULARY:
            return self._merges_beside_vocabulary()
        merges = (self.saved.get("model") or {}).get("merges") or ()
        return [tuple(each.split(" ") if isinstance(each, str) else each) for each in merges]

    @cached_property
    def added(self) -> dict[str, Token]:
        """The tokens that are matched whole before the rest is split, by their text.

        Each new one takes the next id, whatever its `declared_id`, as it does in the tokenizers library.
        """
        added: dict[str, Token] = {}
        vocabulary, named = self.vocabulary, list(self._named_tokens())
        next_id = max(vocabulary.values(), default=-1) + 1
        for token in (*self._numbered_tokens({each["content"] for each in named}), *named):
            if not (text := token["content"]):
                continue
            if text not in added:
                id = vocabulary.get(text, next_id) if vocabulary else token.get("id")
                next_id += text not in vocabulary
                added[text] = token | {"id": id, "declared_id": token.get("id", id)}
            elif "id" in token:
                added[text] = token | {key: added[text][key] for key in ("id", "declared_id")}
        for text in filter(None, map(self._text_of, _ROLES)):
            added[text]["special"] = True
        return added

    def id_of(self, role: str) -> int | None:
        """Return the id of the token that has a role such as "eos_token", if the files give one."""
        text = self._text_of(role)
        return self.added[text]["id"] if text else None

    @cached_property
    def _own_settings(self) -> dict[str, Any]:
        return self.files.tokenizer_settings()

    @cached_property
    def _model_type(self) -> str:
        return str(self.files.fields(CONFIG).get("model_type"))

    def _text_of(self, role: str) -> str | None:
        token = self.settings.get(role)
        text = token.get("content") if isinstance(token, dict) else token
        return text if isinstance(text, str) else None

    def _numbered_tokens(self, special: set[str]) -> list[Token]:
        """Return the tokens that a file gives with an id. The settings' list replaces added_tokens.json."""
        own = self.saved.get("added_tokens") or []
        if (listed := self.settings.get("added_tokens_decoder")) is not None:
            further = [token | {"id": int(id)} for id, token in listed.items()]
        else:
            taken = {token[key] for token in own for key in ("id", "content")}
            further = [
                {"id": id, "content": text, "special": text in special, "normalized": text not in special}
                for text, id in self.files.fields(ADDED_TOKENS).items()
                if taken.isdisjoint((id, text))
            ]
        return [token for each in (own, further) for token in sorted(each, key=lambda token: token["id"])]

    def _named_tokens(self) -> Iterator[Token]:
        """Yield the tokens that are given with no id: by their role, as extra, or by their piece's type."""
        settings = self.settings
        roles = dict.fromkeys((*_ROLES, *(key for key in settings if key.endswith("_token"))))
        tokens = [settings[role] for role in roles if self._text_of(role)]
        extra, older = settings.get("extra_special_tokens"), settings.get("additional_special_tokens") or []
        tokens += [*extra.values(), *older] if isinstance(extra, dict) else extra or older
        if model := self.sentencepiece:
            for text, type in zip(model.pieces, model.types, strict=True):
                if type in (CONTROL, USER_DEFINED):
                    yield {"content": text, "special": type == CONTROL}
        for token in tokens:
            yield (token if isinstance(token, dict) else {"content": token}) | {"special": True}

    def _merges_beside_vocabulary(self) -> list[tuple[str, ...]]:
        from tokenizers.models import BPE

        if not self.files.has(MERGES):
            raise InputError(f"{self.label} has no {MERGES} beside it. Copy it from the model's own folder.")
        with TemporaryDirectory() as scratch:  # the library reads only local files
            paths = [Path(scratch, name) for name in (VOCABULARY, MERGES)]
            for path in paths:
                path.write_bytes(self.files.text(path.name).encode())
            try:
                vocabulary, merges = BPE.read_file(*map(str, paths))
                BPE(vocabulary, merges)
            except Exception as error:  # it raises nothing narrower
                raise InputError(f"{self.label} and its {MERGES} do not make a tokenizer: {error}.") from None
        return list(merges)
