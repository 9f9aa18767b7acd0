"""The small files of a derived model, as they differ from those of its base."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from typing import Any

from weightsmith.core.blob import Blob, BytesBlob
from weightsmith.core.errors import InputError
from weightsmith.core.notes import note
from weightsmith.formats import quantized
from weightsmith.formats.adapters.settings import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from weightsmith.formats.configs import (
    ADDED_TOKENS,
    CONFIG,
    GENERATION_CONFIG,
    PROCESSOR_FILES,
    TOKENIZER,
    TOKENIZER_CONFIG,
    TOKENIZER_FILES,
    VOCABULARIES,
    ModelFiles,
    encode_config,
    text_parts,
    text_setting,
)
from weightsmith.formats.sentence_modules import MODULES, module_paths
from weightsmith.formats.tokenizer import TokenizerFiles
from weightsmith.sources.licences import card_for_result, licence_files, terms_added_by
from weightsmith.storage.tree import OverlayTree

Overlay = dict[str, Blob | None]  # by name. A file that has None goes.


def overlay_for(
    files: ModelFiles,
    beside: ModelFiles,
    tuned: ModelFiles | None,
    config: dict[str, Any],
    altered: Mapping[str, Any],
) -> Overlay:
    """Return the files `beside` the weights that change or go. The model's own `files` may lie elsewhere.

    `tuned` is an adapter's folder, and `altered` has the settings that merging it changed in the `config`.
    """
    usual = GENERATION_CONFIG, *TOKENIZER_FILES, *PROCESSOR_FILES
    overlay = {} if files == beside else _blobs(files, [CONFIG, *usual, *files.template_files()])
    overlay |= dict.fromkeys((ADAPTER_CONFIG, *ADAPTER_WEIGHTS, *quantized.SIDECARS))
    configs = {CONFIG: _renewed(deepcopy(config), altered)}
    terms = {} if files == beside else licence_files(files)
    if tuned and tuned != files:
        terms |= terms_added_by(tuned, files)
        if own := _blobs(tuned, [*usual, *tuned.template_files()]):
            # A loader would mix the base's leftovers with these, and may prefer them.
            overlay |= dict.fromkeys(() if own.keys().isdisjoint(VOCABULARIES) else TOKENIZER_FILES)
            overlay |= dict.fromkeys(files.template_files() if tuned.chat_template() else ())
            overlay |= own
            note(f"These files are the adapter's: {', '.join(own)}.")
        if tuned.has(MODULES):
            overlay |= dict.fromkeys(module_paths(files)) | _blobs(tuned, module_paths(tuned))
    elif tuned or files != beside:
        terms |= card_for_result(files)
    overlay |= {name: BytesBlob(name, text) for name, text in terms.items()}
    if tuned and files.has(CONFIG):
        if altered.get("vocab_size", 0) > (text_setting(files.fields(CONFIG), "vocab_size") or 0):
            _require_new_tokens(tuned)
        if tuned != files and any(map(tuned.has, TOKENIZER_FILES)):
            joined = OverlayTree(files.tree.label, _blobs(files, (CONFIG, *usual)) | overlay)
            tokenizer = TokenizerFiles(ModelFiles(joined))
            _add_padding_token(configs[CONFIG], tokenizer)
            configs |= _with_end_token(configs[CONFIG], tokenizer, files)
    for name, fields in configs.items():
        if files.has(CONFIG) and (fields != files.fields(name) or name in overlay):
            overlay[name] = BytesBlob(files.label_of(name), encode_config(fields))
    return overlay


def _blobs(place: ModelFiles, names: Iterable[str]) -> Overlay:
    return {name: place.blob(name) for name in names if place.has(name)}


def _renewed(config: dict[str, Any], altered: Mapping[str, Any]) -> dict[str, Any]:
    for part in text_parts(config):
        is_text = part is text_parts(config)[0]
        part |= {
            key: value for key, value in altered.items() if key != "vocab_size" or is_text or key in part
        }
    return config


def _require_new_tokens(tuned: ModelFiles) -> None:
    """A vocabulary that grew without a tokenizer may only have been padded. Half a tokenizer is a loss."""
    if (
        any(map(tuned.has, (*VOCABULARIES, ADDED_TOKENS)))
        or "added_tokens_decoder" in tuned.tokenizer_settings()
    ):
        return
    advice = "If tokens were added, save the tokenizer of training into the adapter's folder."
    if tuned.has(TOKENIZER_CONFIG):
        raise InputError(f"{tuned.label_of(TOKENIZER_CONFIG)} has no {TOKENIZER} beside it. {advice}")
    note(f"The adapter has a larger vocabulary than its base, and no tokenizer. {advice}")


def _add_padding_token(config: dict[str, Any], tokenizer: TokenizerFiles) -> None:
    """A decoder classifies by its last token before the padding. PEFT does not save which token that is."""
    is_classifier = "ForSequenceClassification" in str(config.get("architectures"))
    if is_classifier and (padding := tokenizer.id_of("pad_token")) is not None:
        text_parts(config)[0]["pad_token_id"] = padding


def _with_end_token(
    config: dict[str, Any], tokenizer: TokenizerFiles, base: ModelFiles
) -> dict[str, dict[str, Any]]:
    """Return the configs that must change for generation to stop at the end token of a new tokenizer.

    Trainer adds it to the model's settings as training starts, and PEFT saves none of those.
    """
    if (end := tokenizer.id_of("eos_token")) is None:
        return {}
    if isinstance(size := text_setting(config, "vocab_size"), int) and end >= size:
        raise InputError(
            f"The adapter's tokenizer ends a text with token {end:,}, and the merged model has only {size:,} "
            "tokens. Save the adapter again, with save_embedding_layers=True."
        )
    if end == TokenizerFiles(base).id_of("eos_token") and end in base.stop_tokens():
        return {}
    joined = tokenizer.files
    has_own = joined.has(GENERATION_CONFIG)
    for part in text_parts(config):
        if (stops := part.get("eos_token_id")) is not None:
            part["eos_token_id"] = end if has_own and isinstance(stops, int) else _with(end, stops)
    stops = _with(end, joined.stop_tokens() or base.stop_tokens())
    return {GENERATION_CONFIG: joined.fields(GENERATION_CONFIG) | {"eos_token_id": stops}} if has_own else {}


def _with(end: int, stops: int | list[int]) -> list[int]:
    return list(dict.fromkeys([end, *([stops] if isinstance(stops, int) else stops)]))
