"""Which of llama.cpp's built-in tokenizers follows the rules of the one that transformers loads.

A GGUF file holds only a name for its rules. They are matched whole and by what they do, so a fine-tune with
added tokens is recognised, as is another spelling, and a tokenizer that differs in one rule is not.
"""

import json
from dataclasses import dataclass, replace

from weightsmith.core.errors import InputError
from weightsmith.core.notes import note
from weightsmith.formats.configs import SENTENCEPIECE, TOKENIZER, TOKENIZER_CONFIG
from weightsmith.formats.gguf.tokenizers.steps import Step, Steps, probe_texts, steps_of
from weightsmith.formats.sentencepiece_model import UNUSED
from weightsmith.formats.tokenizer import BYTE_LEVEL_CLASSES, GENERIC, SENTENCEPIECE_CLASSES, TokenizerFiles

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # as SentencePiece writes one


@dataclass(frozen=True)
class Builtin:
    """One of llama.cpp's built-in tokenizers."""

    model: str  # llama.cpp's names: "gpt2" for byte-level BPE, "llama" or "gemma4" for SentencePiece
    pre_tokenizer: str
    adds_space: bool = False
    caveat: str | None = None
    ignores_merges: bool = False  # for a piece that is a token
    strips_as_phi3: bool = False  # it drops the spaces after most added tokens, if the model is so named

    @property
    def is_sentencepiece(self) -> bool:
        return self.model != "gpt2"


def _bytes(*, use_regex: bool) -> Step:
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": use_regex}


def _split(regex: str) -> list[Step]:
    split = {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False}
    return [split, _bytes(use_regex=False)]


_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORDS = _ENDINGS + r"|[^\r\n\p{L}\p{N}]?\p{L}+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LLAMA3 = _split(_WORDS + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES)
_QWEN2 = _split(_WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES)
_QWEN35 = _split(
    _ENDINGS + r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + _SPACES
)
_TEKKEN, _GPT4O = (
    _split(
        rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+{ending}|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*{ending}"
        rf"|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|" + _SPACES
    )
    for ending, digits in (("", ""), (f"{_ENDINGS}?", "{1,3}"))
)
_DIGITS = {"type": "Digits", "individual_digits": True}
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
# It comes after the spaces have been replaced, and so finds none.
_IDLE_SPLIT = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
_METASPACE = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": "first", "split": False}

_NO_NFC = "llama.cpp does not compose accents (NFC) as this tokenizer does. Most text is already composed."
_MORE_SPACES = (
    "llama.cpp puts a space before the text and after each special token, as SentencePiece does. "
    "transformers leaves some of those out."
)
_OF_CLASS = {
    "GPT2Tokenizer": Builtin("gpt2", "gpt-2"),
    "Qwen2Tokenizer": Builtin("gpt2", "qwen2", caveat=_NO_NFC),
    "Qwen3_5Tokenizer": Builtin("gpt2", "qwen35", caveat=_NO_NFC),
}
_NO_SPACE, _SOME_SPACES = Builtin("llama", "default"), Builtin("llama", "default", True, _MORE_SPACES)

_KNOWN = [
    (Steps([], [_bytes(use_regex=True)]), _OF_CLASS["GPT2Tokenizer"]),
    (Steps([], [_DIGITS, _bytes(use_regex=True)]), Builtin("gpt2", "smollm")),
    (Steps([], _LLAMA3), Builtin("gpt2", "llama-bpe", ignores_merges=True)),
    (Steps([], _LLAMA3), Builtin("gpt2", "smaug-bpe")),
    (Steps([], _TEKKEN), Builtin("gpt2", "tekken", ignores_merges=True)),
    (Steps([], _QWEN2), Builtin("gpt2", "qwen2")),
    (Steps([{"type": "NFC"}], _QWEN2), _OF_CLASS["Qwen2Tokenizer"]),
    (Steps([{"type": "NFC"}], _QWEN35), _OF_CLASS["Qwen3_5Tokenizer"]),
    (Steps([], _GPT4O), Builtin("gpt2", "gpt-4o")),
    (Steps([{"type": "Prepend", "prepend": SPACE}, _MARK_SPACES], []), Builtin("llama", "default", True)),
    (Steps([], [_METASPACE]), _SOME_SPACES),
    (Steps([_MARK_SPACES], [_IDLE_SPLIT]), _NO_SPACE),
]
_UNSTRIPPED_IN_PHI3 = {"<unk>", "<s>", "<|endoftext|>"}
_OTHER_OPTIONS = ("dropout", "continuing_subword_prefix", "end_of_word_suffix")
_SUPPORTED = (
    "Those of GPT-2, GPT-4o, SmolLM, Llama 3, Tekken, Qwen2 and Qwen3.5 are supported, and SentencePiece BPE "
    "as in Llama 2, Mistral and Gemma."
)


def rules_of(tokenizer: TokenizerFiles, architecture: str) -> Builtin:
    """Return the built-in tokenizer that gives the same tokens. Raises if there is none."""
    rules, added = _splitting(tokenizer), tokenizer.added
    # That one merges only the listed pairs, but never across the start or the end of a line.
    if architecture == "gemma4" and rules == _NO_SPACE and tokenizer.merges:
        pairs = (left[-1:] + right[:1] for left, right in tokenizer.merges)
        if all(pair.count("\n") != 1 for pair in pairs):
            return Builtin("gemma4", "gemma4")
    unstripped = {text for text, token in added.items() if not token.get("rstrip")}
    return replace(rules, strips_as_phi3="</s>" in added and unstripped == _UNSTRIPPED_IN_PHI3)


def _splitting(tokenizer: TokenizerFiles) -> Builtin:
    if tokenizer.source == SENTENCEPIECE:
        return _of_sentencepiece(tokenizer)
    name = tokenizer.loaded_class
    if tokenizer.source != TOKENIZER:
        if name not in BYTE_LEVEL_CLASSES:
            raise InputError(
                f"{tokenizer.label} has tokens and no rules, and its class, {name}, is not "
                f"{' or '.join(BYTE_LEVEL_CLASSES)}. Copy in the model's {TOKENIZER}."
            )
        return _of_class(tokenizer)
    if tokenizer.has_own_code and name != GENERIC:
        raise InputError(
            f"The class of {tokenizer.label} is code of the model's own, which may have other rules. If it "
            f"follows that file, remove auto_map from {TOKENIZER_CONFIG}."
        )
    saved = _of_saved(tokenizer)
    if name not in (SENTENCEPIECE_CLASSES if saved.is_sentencepiece else BYTE_LEVEL_CLASSES):
        return saved
    rebuilt = _of_class(tokenizer)
    if (rebuilt.pre_tokenizer, rebuilt.adds_space) == (saved.pre_tokenizer, saved.adds_space):
        return saved
    if saved.is_sentencepiece and tokenizer.settings.get("add_prefix_space") is rebuilt.adds_space:
        return rebuilt  # every version of transformers follows that setting
    # The saved rules are those of training: transformers 4 followed them, and 5 saves those that it follows.
    note(
        f"The file splits text as {TOKENIZER} says, which is right for the model. transformers 5 takes the "
        f"rules of {name}, which differ."
    )
    return saved


def _of_class(tokenizer: TokenizerFiles) -> Builtin:
    name, adds_space = tokenizer.loaded_class, tokenizer.settings.get("add_prefix_space")
    if name in SENTENCEPIECE_CLASSES:
        return _NO_SPACE if name == "GemmaTokenizer" or adds_space is False else _SOME_SPACES
    if adds_space:
        raise InputError(
            f"{tokenizer.files.label_of(TOKENIZER_CONFIG)} sets add_prefix_space, and llama.cpp puts no "
            "space before the text of a byte-level tokenizer."
        )
    return _OF_CLASS[name]


def _of_saved(tokenizer: TokenizerFiles) -> Builtin:
    model = tokenizer.saved["model"]
    kind = model.get("type") or ("BPE" if "merges" in model else None)  # early files name none
    steps = Steps(*(steps_of(tokenizer.saved.get(key)) for key in ("normalizer", "pre_tokenizer")))
    if kind == "BPE" and not any(map(model.get, _OTHER_OPTIONS)):
        fitting = [each for each in _KNOWN if model.get("byte_fallback") or not each[1].is_sentencepiece]
        alike = [rules for known, rules in fitting if steps == known]  # the usual spelling needs no run
        alike = alike or [rules for known, rules in fitting if steps.act_as(known)]
        for rules in alike:
            if rules.ignores_merges == bool(model.get("ignore_merges")):
                return rules
        if alike and _merges_make_every_token(tokenizer):  # so that ignore_merges changes nothing
            return alike[0]
    options = {
        key: model[key] for key in ("byte_fallback", "ignore_merges", *_OTHER_OPTIONS) if model.get(key)
    }
    found = json.dumps(
        [{"type": kind} | options, *steps.normalizers, *steps.pre_tokenizers], ensure_ascii=False
    )
    raise InputError(
        f"{tokenizer.label} has rules that match none of the supported tokenizers: {found[:1000]}. "
        + _SUPPORTED
    )


def _merges_make_every_token(tokenizer: TokenizerFiles) -> bool:
    from tokenizers.models import BPE

    try:
        model = BPE(tokenizer.vocabulary, [(left, right) for left, right in tokenizer.merges])
    except Exception as error:  # it raises nothing narrower
        raise ValueError(error) from None
    learnt = tokenizer.vocabulary.keys() - tokenizer.added.keys()
    return all([each.value for each in model.tokenize(text)] == [text] for text in learnt)


def _of_sentencepiece(tokenizer: TokenizerFiles) -> Builtin:
    if not (model := tokenizer.sentencepiece):
        raise InputError(
            f"{tokenizer.label} is damaged, or is no SentencePiece model but tiktoken's or Git LFS's file of "
            f"that name. Copy it again, or copy in the model's {TOKENIZER}."
        )
    if model.algorithm != "BPE":
        raise InputError(f"{tokenizer.label} is a SentencePiece {model.algorithm} model. {_SUPPORTED}")
    prefix = SPACE if model.processor.Normalize("a").startswith(SPACE) else ""
    if any(model.processor.Normalize(text) != prefix + text.replace(" ", SPACE) for text in probe_texts()):
        raise InputError(
            f"{tokenizer.label} normalises text, as by NFKC or by removing spaces, and llama.cpp would not."
        )
    for text, type in zip(model.pieces, model.types, strict=True):
        halves = ({text[:cut], text[cut:]} for cut in range(1, len(text)))
        if type == UNUSED and any(pair <= tokenizer.vocabulary.keys() for pair in halves):
            raise InputError(f"{tokenizer.label} marks {text!r} as unused, and llama.cpp would use it.")
    return _SOME_SPACES if prefix and tokenizer.settings.get("add_prefix_space") is not False else _NO_SPACE
