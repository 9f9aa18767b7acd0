"""A tokenizer's tokens, and the order in which they merge, as GGUF metadata."""

import re
from typing import Any

from gguf import GGUFWriter, TokenType

from weightsmith.core.errors import InputError
from weightsmith.core.notes import note
from weightsmith.core.units import plural, some_of
from weightsmith.formats.configs import TOKENIZER, TOKENIZER_CONFIG, ModelFiles
from weightsmith.formats.gguf.config import Config
from weightsmith.formats.gguf.tokenizers.rules import SPACE, Builtin, rules_of
from weightsmith.formats.gguf.tokenizers.special_tokens import add_special_tokens

_SAVE_AGAIN = "Load the tokenizer with transformers and save it again."
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")


def add_tokenizer(writer: GGUFWriter, files: ModelFiles, rows: int, label: str) -> None:
    """Write the tokenizer, with one token for each of the embedding's `rows`, as llama.cpp wants."""
    if not files.has(TOKENIZER):
        raise InputError(
            f"{label} has no {TOKENIZER} beside its config, and a GGUF file holds the tokenizer. "
            "transformers writes one: AutoTokenizer.from_pretrained(name).save_pretrained(folder)."
        )
    tokenizer = Config.read(files, TOKENIZER)
    try:
        rules = rules_of(tokenizer)
        if rules.caveat:
            note(rules.caveat)
        added = _added_tokens(tokenizer, Config.read(files, TOKENIZER_CONFIG), rules, rows)
        tokens, kinds = _tokens(tokenizer, added, rules, rows)
        writer.add_tokenizer_model(rules.model)
        writer.add_tokenizer_pre(rules.pre_tokenizer)
        writer.add_add_space_prefix(rules.adds_space)
        writer.add_token_list([text.encode() for text in tokens])
        writer.add_token_types(kinds)
        if rules.is_sentencepiece:
            _require_bytes(set(tokens), tokenizer.label)
            merges = _merges(tokenizer)
            writer.add_token_scores(_scores(tokens, merges))
            normal = {text for text, kind in zip(tokens, kinds, strict=True) if kind == TokenType.NORMAL}
            _note_unlisted_merges(normal, merges)
        else:
            writer.add_token_merges([f"{left} {right}".encode() for left, right in _merges(tokenizer)])
        add_special_tokens(writer, files, tokenizer, tokens)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"{tokenizer.label}, or a tokenizer file beside it, is not laid out as transformers writes it "
            f"({type(error).__name__}: {error}). {_SAVE_AGAIN}"
        ) from None


def _added_tokens(tokenizer: Config, settings: Config, rules: Builtin, rows: int) -> list[dict[str, Any]]:
    """Return the added tokens that have a row. As in transformers, those in the settings count too."""
    own = tokenizer.get("added_tokens") or []
    further = [
        token | {"id": int(id)} for id, token in settings.section("added_tokens_decoder").fields.items()
    ]
    listed = {token["content"]: token for token in (*further, *own)}
    added = {text: token for text, token in listed.items() if 0 <= token["id"] < rows}
    if beyond := [text for text in listed if text not in added]:
        note(f"These added tokens have no row in the embedding, and were left out: {some_of(beyond)}.")

    options = ["lstrip", "rstrip", "single_word"]
    if rules.adds_space and tokenizer.get("normalizer"):  # which then puts a space before the token too
        options.append("normalized")
    if odd := [text for text, token in added.items() if any(map(token.get, options))]:
        note(f"llama.cpp treats the spaces around these added tokens differently: {some_of(odd)}.")
    return list(added.values())


def _tokens(
    tokenizer: Config, added: list[dict[str, Any]], rules: Builtin, rows: int
) -> tuple[list[str], list[TokenType]]:
    learnt: dict[str, int] = tokenizer.fields["model"]["vocab"]
    if (needed := max(learnt.values()) + 1) > rows:
        raise InputError(
            f"{tokenizer.label} has {needed:,} tokens, and the model's embedding only {rows:,}. "
            "Give the tokenizer that belongs to this model."
        )
    texts: dict[int, str] = {}
    for text, id in (*learnt.items(), *((token["content"], token["id"]) for token in added)):
        if texts.setdefault(id, text) != text:
            raise InputError(
                f"{tokenizer.label} gives the id {id} to both {texts[id]!r} and {text!r}. {_SAVE_AGAIN}"
            )

    kinds = {
        id: TokenType.BYTE if rules.is_sentencepiece and _BYTE.fullmatch(text) else TokenType.NORMAL
        for id, text in texts.items()
    }
    for token in added:
        id, text = token["id"], token["content"]
        if token.get("special"):
            kinds[id] = TokenType.CONTROL
        elif not (rules.is_sentencepiece and SPACE in text):
            kinds[id] = TokenType.USER_DEFINED
        elif text not in learnt:  # a learnt one stays normal: merges make it, and it prints as spaces
            texts[id], kinds[id] = text.replace(SPACE, " "), TokenType.USER_DEFINED
    tokens = [texts.get(id, f"[PAD{id}]") for id in range(rows)]
    if len(set(tokens)) < rows:
        raise InputError(f"{tokenizer.label} gives one token two ids. {_SAVE_AGAIN}")
    return tokens, [kinds.get(id, TokenType.UNUSED) for id in range(rows)]


def _merges(tokenizer: Config) -> list[tuple[str, ...]]:
    model = tokenizer.section("model")
    if not model.get("merges"):
        raise model.refusal("merges", "a list of at least one pair")
    return [tuple(each.split(" ") if isinstance(each, str) else each) for each in model.get("merges")]


def _require_bytes(tokens: set[str], label: str) -> None:
    """Require a token for each byte: llama.cpp spells unknown characters in bytes, and aborts without one."""
    for byte in range(256):
        if f"<0x{byte:02X}>" not in tokens and not (byte < 128 and chr(byte) in tokens):
            raise InputError(f"{label} has no token <0x{byte:02X}>, and llama.cpp needs one for each byte.")


def _scores(tokens: list[str], merges: list[tuple[str, ...]]) -> list[float]:
    """Return scores by which SentencePiece, taking the highest first, merges in the order of BPE."""
    ranks: dict[str, int] = {}
    for rank, (left, right) in enumerate(merges):
        ranks.setdefault(left + right, rank)
    return [-float(ranks.get(text, len(merges))) for text in tokens]


def _note_unlisted_merges(tokens: set[str], merges: list[tuple[str, ...]]) -> None:
    """Note it if a pair that makes a token is not a merge, as every such pair is in SentencePiece."""
    listed = set(merges)
    pairs = ((text[:cut], text[cut:]) for text in tokens for cut in range(1, len(text)))
    if count := sum(pair not in listed and tokens.issuperset(pair) for pair in pairs):
        note(
            f"llama.cpp merges {plural(count, 'pair')} of tokens that this tokenizer does not, "
            "so it will split some words differently."
        )
