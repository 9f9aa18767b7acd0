"""The tokens that start and end a text, and the chat template, as GGUF metadata."""

from gguf import GGUFWriter, Keys

from weightsmith.core.errors import InputError
from weightsmith.core.notes import note
from weightsmith.core.units import some_of
from weightsmith.formats.configs import CONFIG, TOKENIZER_CONFIG, text_setting
from weightsmith.formats.gguf.config import Config
from weightsmith.formats.gguf.tokenizers.steps import steps_of
from weightsmith.formats.tokenizer import SENTENCEPIECE_CLASSES, TokenizerFiles

# llama.cpp stops at these whatever the file says.
_KNOWN_STOPS = frozenset(
    ("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>")
)
_END_OF_INFILL = "▁<EOT>"  # llama.cpp knows CodeLlama's other marks by name, and misspells this one


def add_special_tokens(
    writer: GGUFWriter, tokenizer: TokenizerFiles, tokens: list[str], *, is_embedder: bool
) -> None:
    ids = _ids_by_role(tokenizer, len(tokens))
    marked = [ids.get("eos"), *tokenizer.files.stop_tokens(), tokenizer.id_of("eot_token")]
    marked += [tokenizer.vocabulary.get(_END_OF_INFILL)]
    stops = [id for id in dict.fromkeys(marked) if id is not None and 0 <= id < len(tokens)]
    for role, added in zip(("bos", "eos"), _added_around(tokenizer), strict=True):
        if added and (is_embedder or role not in ids):  # an embedder has no other use for the role
            ids[role] = added[0]
        if added and (added != [ids[role]] or ids[role] >= len(tokens)):
            names = [tokens[id] if id < len(tokens) else f"token {id:,}, which has no row," for id in added]
            raise InputError(
                f"{tokenizer.label} adds {some_of(names)} to each text. "
                f"llama.cpp can add only the model's {role}_token there."
            )
        # Both flags are always written: the defaults of llama.cpp depend on the pre-tokenizer.
        getattr(writer, f"add_add_{role}_token")(bool(added))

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
    for role, id in ids.items():
        getattr(writer, f"add_{role}_token_id")(id)
    if template := tokenizer.files.chat_template():
        writer.add_chat_template(template)
        if templates := writer.kv_data[0].get(Keys.Tokenizer.CHAT_TEMPLATES):
            templates.value.sort()  # they come from a set, whose order differs from run to run


def _ids_by_role(tokenizer: TokenizerFiles, rows: int) -> dict[str, int]:
    """Return the tokenizer's ids, and where it has none that has a row, the config's."""
    config, ids = tokenizer.files.fields(CONFIG), {}
    for role in ("bos", "eos", "unk", "pad"):
        for id in (text_setting(config, f"{role}_token_id"), tokenizer.id_of(f"{role}_token")):
            if type(id) is int and 0 <= id < rows:
                ids[role] = id
    return ids


def _added_around(tokenizer: TokenizerFiles) -> tuple[list[int], list[int]]:
    """Return the tokens that the tokenizer puts before a text, and those that it puts after."""
    before: list[int] = []
    after: list[int] = []
    for step in steps_of(tokenizer.saved.get("post_processor")):
        Config(f"{tokenizer.label}, post_processor", step).require(
            "type", ["TemplateProcessing", "ByteLevel"]
        )
        side = before
        for item in step.get("single", []):
            if "Sequence" in item:
                side = after
            else:
                side += step["special_tokens"][item["SpecialToken"]["id"]]["ids"]
    # Beside a tokenizer.json, transformers 5 drops these settings. But 4 followed them for these classes,
    # so the models were trained that way.
    if not tokenizer.saved or tokenizer.named_class in SENTENCEPIECE_CLASSES:
        for role, side in (("bos", before), ("eos", after)):
            id = tokenizer.id_of(f"{role}_token")
            if tokenizer.settings.get(f"add_{role}_token") and id is not None and not side:
                side.append(id)
    return before, after
