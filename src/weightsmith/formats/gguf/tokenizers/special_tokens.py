"""The tokens that start and end a text, and the chat template, as GGUF metadata."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

from gguf import GGUFWriter, SpecialVocab

from weightsmith.core.errors import InputError
from weightsmith.core.notes import note
from weightsmith.core.units import some_of
from weightsmith.formats.configs import CONFIG, TOKENIZER, TOKENIZER_CONFIG, ModelFiles
from weightsmith.formats.gguf.config import Config
from weightsmith.formats.gguf.tokenizers.rules import steps_of

# llama.cpp stops at these whatever the file says.
_KNOWN_STOPS = frozenset(
    ("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>")
)


def add_special_tokens(writer: GGUFWriter, files: ModelFiles, tokenizer: Config, tokens: list[str]) -> None:
    special = _special_vocab(files, tokens)
    ids = special.special_token_ids
    # Both flags are always written: the defaults of llama.cpp depend on the pre-tokenizer.
    for role, added in zip(("bos", "eos"), _added_around(tokenizer), strict=True):
        special.add_special_token[role] = bool(added)
        if added and (len(added) > 1 or ids.setdefault(role, added[0]) != added[0]):
            raise InputError(
                f"{tokenizer.label}: its post_processor adds {some_of([tokens[id] for id in added])} to each "
                f"text. llama.cpp can add only the {role}_token there."
            )

    stops = [id for id in files.stop_tokens() if 0 <= id < len(tokens)]
    if "eos" not in ids and not stops:
        raise InputError(
            f"{tokenizer.label} comes with no token that ends a text, and llama.cpp would pick one. "
            f"Set eos_token in {TOKENIZER_CONFIG}."
        )
    if "eos" not in ids:
        ids["eos"] = stops[0]
    others = [id for id in stops if id != ids["eos"] and tokens[id] not in _KNOWN_STOPS]
    ids.update(zip(("eot", "eom"), others, strict=False))
    if unmarked := [tokens[id] for id in others[2:]]:
        note(f"A GGUF file has room for three stop tokens, so it runs past these: {some_of(unmarked)}.")
    special.add_to_gguf(writer, quiet=True)


def _special_vocab(files: ModelFiles, tokens: list[str]) -> SpecialVocab:
    """Return the special tokens and chat templates, as the gguf package reads them from a scratch folder."""
    settings = files.tokenizer_settings()
    roles = {key: settings.get(key) for key in ("bos_token", "eos_token", "unk_token", "pad_token")}
    config = Config.read(files, CONFIG)
    fallbacks = config.over(config.section("text_config").fields)
    contents = {
        # It looks for special tokens only among the added ones, though any token can be one.
        TOKENIZER: {"added_tokens": [{"id": id, "content": text} for id, text in enumerate(tokens)]},
        TOKENIZER_CONFIG: roles | {"chat_template": files.chat_template()},
        CONFIG: {key: id for key, id in fallbacks.fields.items() if type(id) is int and id >= 0},
    }
    with TemporaryDirectory() as scratch:
        for name, fields in contents.items():
            Path(scratch, name).write_text(json.dumps(fields))
        return SpecialVocab(scratch, special_token_types=("bos", "eos", "unk", "pad"), n_vocab=len(tokens))


def _added_around(tokenizer: Config) -> tuple[list[int], list[int]]:
    """Return the tokens that the tokenizer puts before a text, and those that it puts after."""
    before: list[int] = []
    after: list[int] = []
    for step in steps_of(tokenizer.get("post_processor")):
        Config(f"{tokenizer.label}, post_processor", step).require(
            "type", ["TemplateProcessing", "ByteLevel"]
        )
        side = before
        for item in step.get("single", []):
            if "Sequence" in item:
                side = after
            else:
                side += step["special_tokens"][item["SpecialToken"]["id"]]["ids"]
    return before, after
