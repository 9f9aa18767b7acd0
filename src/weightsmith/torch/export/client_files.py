"""The small files of an exported folder, such that a client prepares inputs as the model's library does."""

import json
import posixpath
from typing import Any

from weightsmith.core.blob import Blob, BytesBlob
from weightsmith.core.errors import InputError
from weightsmith.core.notes import note
from weightsmith.formats.configs import (
    CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
    VOCABULARIES,
    ModelFiles,
    encode_config,
)
from weightsmith.formats.sentence_modules import MODULES, SETTINGS
from weightsmith.torch.export.embeddings import Embedder
from weightsmith.torch.pretrained import ModelBuilder

_PROBE = " Zoë's 2 cats,\n\nrunning."


def json_file(name: str, fields: dict[str, Any]) -> dict[str, Blob]:
    return {name: BytesBlob(name, encode_config(fields))}


def tokenizer_files(builder: ModelBuilder, embedder: Embedder | None) -> dict[str, Blob]:
    """Return the files that must change, since transformers.js reads only two of a tokenizer's."""
    files = builder.pretrained.files
    tokenizer: Any = None
    files.fields(TOKENIZER)  # raises if it is damaged
    stored = files.fields(TOKENIZER_CONFIG)
    if any(map(files.has, (*VOCABULARIES, TOKENIZER_CONFIG))):
        try:
            tokenizer = builder.tokenizer()
        except InputError as error:
            note(f"{error} Until then, clients may not be able to use the folder.")
    if not hasattr(tokenizer, "backend_tokenizer"):
        if not files.has(TOKENIZER) and (tokenizer is not None or embedder):
            note(f"{builder.label} has no {TOKENIZER}, and clients such as transformers.js need one.")
        return {}
    settings = stored | {
        key: text for key, text in tokenizer.special_tokens_map.items() if not stored.get(key)
    }
    if embedder:
        settings |= _embedders_settings(embedder, tokenizer, builder)
    changed = json_file(TOKENIZER_CONFIG, settings) if settings != stored or not stored else {}
    if not _is_whole_in(files, tokenizer.backend_tokenizer):
        changed[TOKENIZER] = BytesBlob(TOKENIZER, tokenizer.backend_tokenizer.to_str().encode())
    return changed


def module_files(embedder: Embedder) -> dict[str, Blob]:
    """Return the configs of the modules, which may be an adapter's. The transformer's folder is the top."""
    listing, first = embedder.files, embedder.transformer
    found = {SETTINGS: listing, first.config_name: first.files}
    found |= {posixpath.join(each.path, each.config_name): listing for each in embedder.modules[1:]}
    blobs = {name: place.blob(name) for name, place in found.items() if place.has(name)}
    if not first.path:
        return blobs | {MODULES: listing.blob(MODULES)}
    listed = json.loads(listing.text(MODULES))
    listed[0]["path"] = ""
    return blobs | {MODULES: BytesBlob(MODULES, json.dumps(listed, indent=2).encode())}


def _embedders_settings(embedder: Embedder, tokenizer: Any, builder: ModelBuilder) -> dict[str, Any]:
    """Return what sentence-transformers changes in a tokenizer as it loads it."""
    settings = embedder.transformer.settings
    if settings.get("do_lower_case") and tokenizer.tokenize("The Cat") != tokenizer.tokenize("the cat"):
        raise InputError(
            f"{builder.label} has do_lower_case, which its tokenizer alone does not apply. Export the graph "
            "alone, with -o NAME.onnx, and put each text in lower case yourself."
        )
    own = settings.get("processor_kwargs") or settings.get("tokenizer_args") or {}
    own.pop("trust_remote_code", None)
    longest = settings.get("max_seq_length")
    positions = builder.pretrained.files.fields(CONFIG).get("max_position_embeddings") or 0
    if not longest and positions > 0:
        longest = min(tokenizer.model_max_length, positions)
    return {"model_max_length": longest, **own} if longest else dict(own)


def _is_whole_in(files: ModelFiles, loaded: Any) -> bool:
    """Say whether tokenizer.json alone does what the tokenizer that was `loaded` from all its files does."""
    if not files.has(TOKENIZER):
        return False

    def behaviour(text: str) -> object:
        tokenizer = type(loaded).from_str(text)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        added = {number: token.content for number, token in tokenizer.get_added_tokens_decoder().items()}
        return added, tokenizer.encode(_PROBE).ids

    try:
        return behaviour(files.text(TOKENIZER)) == behaviour(loaded.to_str())
    except Exception:  # the only kind that tokenizers raises
        return False
