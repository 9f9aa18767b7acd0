"""A tokenizer's tokens, and the order in which they merge, as GGUF metadata."""

import re

from gguf import GGUFWriter, TokenType

from weightsmith.core.errors import InputError
from weightsmith.core.notes import note
from weightsmith.core.units import plural
from weightsmith.formats.configs import MERGES, SENTENCEPIECE, TOKENIZER, VOCABULARY, ModelFiles
from weightsmith.formats.gguf.family import Family
from weightsmith.formats.gguf.tokenizers.added_tokens import added_tokens, note_overlaps
from weightsmith.formats.gguf.tokenizers.rules import SPACE, Builtin, rules_of
from weightsmith.formats.gguf.tokenizers.special_tokens import add_special_tokens
from weightsmith.formats.tokenizer import Token, TokenizerFiles

_BYTE = re.compile(r"<0x[0-9A-F]{2}>")


def add_tokenizer(
    writer: GGUFWriter, files: ModelFiles, family: Family, label: str, *, is_embedder: bool
) -> Builtin:
    """Write the tokenizer, with one token for each of the embedding's rows, and return its rules."""
    tokenizer, rows = TokenizerFiles(files), family.vocabulary
    if not tokenizer.source:
        raise InputError(
            f"{label} has no {TOKENIZER}, {SENTENCEPIECE}, or {VOCABULARY} with {MERGES} beside its config, "
            "and a GGUF file holds the tokenizer. Copy in that of the model which it was trained from."
        )
    try:
        rules = rules_of(tokenizer, family.architecture)
        if rules.caveat:
            note(rules.caveat)
        tokens, kinds = _tokens(tokenizer, added_tokens(tokenizer, rules, rows), rules, family)
        whole = (TokenType.CONTROL, TokenType.USER_DEFINED)
        note_overlaps(tokenizer, [text for text, kind in zip(tokens, kinds, strict=True) if kind in whole])
        writer.add_tokenizer_model(rules.model)
        writer.add_tokenizer_pre(rules.pre_tokenizer)
        writer.add_add_space_prefix(rules.adds_space)
        writer.add_token_list([text.encode() for text in tokens])
        writer.add_token_types(kinds)
        if rules.is_sentencepiece:
            _require_bytes(set(tokens), tokenizer.label)
        if model := tokenizer.sentencepiece:
            scores = [model.processor.GetScore(id) for id in range(len(model.pieces))]
            writer.add_token_scores(scores + [min(scores)] * (rows - len(scores)))
        elif not tokenizer.merges:
            raise InputError(f"{tokenizer.label} has no merges, and llama.cpp needs at least one.")
        elif rules.model == "llama":
            writer.add_token_scores(_scores(tokens, tokenizer.merges))
            normal = {text for text, kind in zip(tokens, kinds, strict=True) if kind == TokenType.NORMAL}
            _note_unlisted_merges(normal, tokenizer.merges)
        else:
            writer.add_token_merges([f"{left} {right}".encode() for left, right in tokenizer.merges])
        add_special_tokens(writer, tokenizer, tokens, is_embedder=is_embedder)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"{tokenizer.label}, or a tokenizer file beside it, is not laid out as transformers writes it "
            f"({type(error).__name__}: {error}). Copy those files again from the model's own folder."
        ) from None
    return rules


def _tokens(
    tokenizer: TokenizerFiles, added: list[Token], rules: Builtin, family: Family
) -> tuple[list[str], list[TokenType]]:
    learnt, rows = tokenizer.vocabulary, family.vocabulary
    texts: dict[int, str] = {}
    for text, id in (*learnt.items(), *((token["content"], token["id"]) for token in added)):
        if texts.setdefault(id, text) != text:
            raise InputError(f"{tokenizer.label} gives the id {id} to both {texts[id]!r} and {text!r}.")

    kinds = {
        id: TokenType.BYTE if rules.is_sentencepiece and _BYTE.fullmatch(text) else TokenType.NORMAL
        for id, text in texts.items()
    }
    for token in added:
        id, text = token["id"], token["content"]
        if token.get("special") and text not in family.shown_tokens:
            kinds[id] = TokenType.CONTROL
        elif not (rules.is_sentencepiece and SPACE in text):
            kinds[id] = TokenType.USER_DEFINED
        elif text not in learnt or tokenizer.sentencepiece:
            # Otherwise it stays normal: merges make it, and it prints as spaces.
            texts[id], kinds[id] = text.replace(SPACE, " "), TokenType.USER_DEFINED
    tokens = [texts.get(id, f"[PAD{id}]") for id in range(rows)]
    if len(set(tokens)) < rows:
        raise InputError(f"{tokenizer.label} has two tokens that llama.cpp would spell alike.")
    return tokens, [kinds.get(id, TokenType.UNUSED) for id in range(rows)]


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
