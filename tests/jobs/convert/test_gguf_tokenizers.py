"""Tokenizers in GGUF. llama.cpp must give the tokens of the one that transformers loads from the folder."""

import io
import json
import shutil

import pytest
import sentencepiece
import transformers
from tokenizers import Tokenizer

import weightsmith as ws
from tests.formats.gguf_files import converted, edit, field, refusal
from tests.formats.llama_cpp import TEXT, llama_tokens, make_model, make_tokenizer, run, transformers_logits

SETTINGS, SAVED = "tokenizer_config.json", "tokenizer.json"
MARKED = TEXT + "a  1<s>b</s><new>c<stop> <|turn|><tool>d<|endoftext|>"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"


def saved(folder):
    return json.loads((folder / SAVED).read_text())


def assert_as_transformers(folder, text=MARKED):
    """Returns the report's notes, as one text."""
    report = ws.convert(folder, path := folder / "m.gguf", force=True)
    reference = transformers.AutoTokenizer.from_pretrained(folder)
    assert llama_tokens(path, text) == reference.encode(text)
    assert field(path, "tokenizer.ggml.eos_token_id") == reference.eos_token_id
    return " ".join(report.notes)


def with_sentencepiece(folder, **options):
    """Gives the model only a tokenizer.model, and returns that as its own library runs it."""
    usual = {"model_type": "bpe", "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT.split("\n")),
        model_writer=(file := io.BytesIO()),
        vocab_size=420,
        hard_vocab_limit=False,
        num_threads=1,
        minloglevel=2,
        **(usual | {"byte_fallback": True} | options),
    )
    make_model(folder, "llama", vocab_size=424, bos_token_id=1, eos_token_id=2)
    (folder / SAVED).unlink()
    (folder / "tokenizer.model").write_bytes(file.getvalue())
    (folder / SETTINGS).write_text(json.dumps({"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}))
    return sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())


@pytest.mark.parametrize(
    "kind",
    [
        "gpt-2",
        "smollm",
        "llama-bpe",
        "smaug-bpe",
        "tekken",
        "qwen2",
        "qwen35",
        "gpt-4o",
        "sentencepiece",
        "metaspace",
        "gemma",
    ],
)
def test_llama_cpp_gives_the_tokens_of_transformers(folder, kind):
    make_model(folder, "llama", tokenizer=kind)
    text = TEXT + "Unseen: żółć 🦙🇫🇷, 3.14159 and 1000000, an unmerged word,     five spaces \n\n1\r\n  "
    if kind != "metaspace":  # it puts no space after them, and the report says so
        text += "<|turn|>user <tool>such naïveté</s> again<tool><tool>"
    report = ws.convert(folder, folder / "m.gguf")
    assert llama_tokens(folder / "m.gguf", text) == make_tokenizer(kind).encode(text)
    assert len(report.notes) == (kind in ("metaspace", "qwen2", "qwen35"))


def test_gemma_4_merges_only_the_listed_pairs_and_shows_the_marks_of_its_chats(folder):
    make_model(folder, "gemma4_text")
    edit(folder / SETTINGS, extra_special_tokens=["<|channel>", "<|image>"])
    assert assert_as_transformers(folder, MARKED + "żółć 🦙 \n\n\n<|channel>x") == ""
    tokens, kinds = (field(folder / "m.gguf", f"tokenizer.ggml.{key}") for key in ("tokens", "token_type"))
    assert [kinds[tokens.index(each)] for each in ("<|channel>", "<|image>")] == [4, 3]


@pytest.mark.parametrize("name", ["tuned", "Phi-3-tuned"])
def test_spaces_after_the_marks_of_phi_3_are_dropped_whatever_the_model_is_called(tmp_path, name):
    make_model(folder := tmp_path / name, "phi3")
    tokens = saved(folder)["added_tokens"]
    added = [each | {"rstrip": each["content"] != "<s>"} for each in tokens]
    added += [
        added[0] | {"id": id, "content": text}
        for id, text in ((0, "<unk>"), (tokens[-1]["id"] + 1, "<|endoftext|>"))
    ]
    edit(folder / SAVED, added_tokens=added)
    assert assert_as_transformers(folder, "<|turn|>\n The end</s>  a<|endoftext|>\nb<tool> c") == ""


def test_generation_stops_where_the_generation_config_says(folder):
    model = make_model(folder, "llama")
    tokenizer = make_tokenizer("llama-bpe")
    first = int(transformers_logits(model, tokenizer.encode("The"))[-1].argmax())
    # llama-completion prints from a thread of its own, and now and then exits before that has.
    assert not run("llama-simple", "-m", converted(folder), "-n", 4, "The").endswith("The\n")
    edit(folder / "generation_config.json", eos_token_id=[tokenizer.eos_token_id, first])
    assert run("llama-simple", "-m", converted(folder), "-n", 4, "The").endswith("The\n")


def test_the_chat_templates_are_those_that_transformers_uses(folder):
    make_model(folder, "llama")
    edit(folder / "tokenizer_config.json", chat_template="{{ 'old' }}")
    assert field(converted(folder), "tokenizer.chat_template") == "{{ 'old' }}"
    (folder / "chat_template.jinja").write_text("{{ 'né' }}")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("{{ tools }}")
    expected = transformers.AutoTokenizer.from_pretrained(folder).chat_template
    path = converted(folder)
    assert field(path, "tokenizer.chat_template") == expected["default"]
    assert field(path, "tokenizer.chat_template.tool_use") == expected["tool_use"]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"normalizer": {"type": "Lowercase"}}, "Lowercase.*Qwen2"),
        ({"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": True}}, "add_prefix_space.*Qwen2"),
        ({"model": {"type": "Unigram", "vocab": []}}, "Unigram"),
        ({"model": {"type": "BPE", "vocab": {"a": 9999}, "merges": []}}, "10,000 tokens"),
        ({"model": {"type": "BPE", "vocab": 3}}, "not laid out"),
        ({"added_tokens": [{"id": 5, "content": "<renamed>"}]}, "id 5 to both"),
        ({"post_processor": {"type": "RobertaProcessing"}}, "RobertaProcessing"),
    ],
)
def test_a_tokenizer_that_llama_cpp_would_not_follow_is_refused(folder, changes, words):
    make_model(folder, "gpt2")
    edit(folder / "tokenizer.json", **changes)
    with pytest.raises(ws.WeightsmithError, match=words):
        converted(folder)


def test_merges_that_sentencepiece_would_not_have_made_are_noted(folder):
    make_model(folder, "gemma2")
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    edit(folder / "tokenizer.json", model=model | {"merges": model["merges"][:-3]})
    assert "merges 3 pairs" in ws.convert(folder, folder / "m.gguf").notes[0]


def special(text, **options):
    return {"content": text, "special": True, "normalized": False} | options


@pytest.mark.parametrize(
    "files",
    [
        lambda n: {"added_tokens.json": {"<stop>": n + 1, "<new>": n}, SETTINGS: {"eos_token": "<stop>"}},
        lambda n: {"added_tokens.json": {"<new>": n + 2, "<stop>": n - 1}},  # a gap, and an id that is taken
        lambda n: {SETTINGS: {"added_tokens_decoder": {n: special("<new>"), n + 50: special("<stop>")}}},
        lambda n: {SETTINGS: {"pad_token": "<new>", "eos_token": "<stop>"}},
        lambda n: {SETTINGS: {"extra_special_tokens": {}, "additional_special_tokens": ["<stop>", "<new>"]}},
        lambda n: {SETTINGS: {"extra_special_tokens": ["<stop>"], "image_token": "<new>"}},
        lambda n: {SETTINGS: {"extra_special_tokens": {"a_token": "<stop>"}, "sep_token": "<new>"}},
        lambda n: {"special_tokens_map.json": {"eos_token": {"content": "<|turn|>"}, "mask_token": "<new>"}},
        lambda n: {"special_tokens_map.json": {"additional_special_tokens": ["<new>"]}},
        lambda n: {
            SETTINGS: {"added_tokens_decoder": {n: special("<stop>")}},
            "special_tokens_map.json": {"eos_token": "<|turn|>"},
            "added_tokens.json": {"<new>": n + 1},
        },
    ],
)
def test_tokens_that_are_declared_beside_the_tokenizer_get_the_ids_of_transformers(folder, files):
    make_model(folder, "llama")
    for name, fields in files(len(make_tokenizer("llama-bpe"))).items():
        edit(folder / name, **fields)
    assert_as_transformers(folder)


def test_a_token_with_no_row_is_left_out(folder):
    make_model(folder, "llama", vocab_size=len(make_tokenizer("llama-bpe")))
    edit(folder / SETTINGS, pad_token="<pad>")
    assert "left out: <pad>" in assert_as_transformers(folder)


def test_a_start_token_that_is_only_in_the_vocabulary_is_matched_whole(folder):
    make_model(folder, "llama")
    fields = saved(folder)
    fields["model"]["vocab"] |= {token["content"]: token["id"] for token in fields["added_tokens"]}
    edit(folder / SAVED, model=fields["model"], added_tokens=[])
    assert_as_transformers(folder)


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_settings_add_the_start_and_end_token_for_the_classes_that_followed_them(folder, family):
    make_model(folder, family, tokenizer="qwen2")
    edit(folder / SETTINGS, add_bos_token=True, add_eos_token=True)
    assert_as_transformers(folder)
    edit(folder / SETTINGS, tokenizer_class="LlamaTokenizerFast")
    # transformers 5 follows them only as arguments.
    reference = transformers.AutoTokenizer.from_pretrained(folder, add_bos_token=True, add_eos_token=True)
    assert llama_tokens(converted(folder), TEXT) == reference.encode(TEXT)


@pytest.mark.parametrize(
    ("family", "kind", "settings", "is_changed"),
    [
        ("llama", "smollm", {"tokenizer_class": "GPT2Tokenizer"}, True),
        ("mistral", "smollm", {"tokenizer_class": "GPT2Tokenizer"}, False),
        ("qwen2", "gpt-2", {}, True),
        ("qwen3", "gpt-2", {}, False),
        ("gpt2", "llama-bpe", {"tokenizer_class": None}, True),
        ("llama", "llama-bpe", {"tokenizer_class": "LlamaTokenizerFast"}, False),
        ("llama", "llama-bpe", {"tokenizer_class": "Llama9Tokenizer"}, False),
        ("gemma2", "sentencepiece", {"tokenizer_class": "GemmaTokenizer"}, True),
    ],
)
def test_the_saved_rules_outrank_those_of_the_class(folder, family, kind, settings, is_changed):
    make_model(folder, family, tokenizer=kind)
    edit(folder / SETTINGS, **settings)
    notes = " ".join(ws.convert(folder, path := folder / "m.gguf").notes)
    expected = Tokenizer.from_file(str(folder / SAVED)).encode(TEXT).ids
    assert llama_tokens(path, TEXT) == expected
    assert ("which differ" in notes) == is_changed
    assert is_changed or transformers.AutoTokenizer.from_pretrained(folder).encode(TEXT) == expected


def test_a_setting_that_takes_the_first_space_away_is_followed(folder):
    make_model(folder, "llama", tokenizer="sentencepiece")
    edit(folder / SETTINGS, tokenizer_class="LlamaTokenizer", add_prefix_space=False)
    assert_as_transformers(folder)


def test_a_class_with_unknown_rules_is_refused(folder):
    make_model(folder, "llama")
    edit(folder / SETTINGS, tokenizer_class="OwnTokenizer", auto_map={"AutoTokenizer": ["own.Own", None]})
    assert "auto_map" in refusal(folder)
    edit(folder / SETTINGS, without=["auto_map"])
    edit(folder / SETTINGS, tokenizer_class="GPT2Tokenizer", add_prefix_space=True)
    assert "add_prefix_space" in refusal(folder)
    edit(folder / SETTINGS, tokenizer_class="PreTrainedTokenizerFast", without=["add_prefix_space"])
    assert_as_transformers(folder)


@pytest.mark.parametrize(
    ("tokens", "text", "differs"),
    [
        (["sales tax", "tax return form"], "sales tax return form", True),
        (["the sales tax", "tax form"], "the sales tax form", False),
        (["==", "===", "====="], "=" * 8, False),
        (["a<tool>b"], "a<tool>b", True),
    ],
)
def test_added_tokens_are_noted_if_llama_cpp_splits_their_overlap_otherwise(folder, tokens, text, differs):
    make_model(folder, "llama")
    reference = make_tokenizer("llama-bpe")
    reference.add_tokens(tokens)
    reference.save_pretrained(folder)
    notes = ws.convert(folder, folder / "m.gguf").notes
    assert (llama_tokens(folder / "m.gguf", text) != reference.encode(text)) == differs
    assert [text in note for note in notes] == [True] * differs


def respell(folder, old="", new="", normalizer=None, **split):
    fields = saved(folder)
    step = fields["pre_tokenizer"]["pretokenizers"][0]
    assert old in step["pattern"]["Regex"]
    step |= split | {"pattern": {"Regex": step["pattern"]["Regex"].replace(old, new, 1)}}
    edit(folder / SAVED, pre_tokenizer=fields["pre_tokenizer"], normalizer=normalizer)


@pytest.mark.parametrize(
    "spelling",
    [
        {"behavior": "Removed", "invert": True},
        {"old": "(?i:'s|'t|'re|'ve|'m|'ll|'d)", "new": "'(?i:[sdmt]|ll|ve|re)"},
    ],
)
def test_another_spelling_of_a_known_rule_is_recognised(folder, spelling):
    make_model(folder, "llama", tokenizer="smaug-bpe")
    respell(folder, **spelling)
    assert not assert_as_transformers(folder)


def test_a_tokenizer_that_differs_in_one_rule_is_refused(folder):
    make_model(folder, "llama", tokenizer="smaug-bpe")
    original = (folder / SAVED).read_text()
    for near_miss in [
        {"old": "{1,3}", "new": "{1,4}"},
        {"old": "?i:", "new": "?:"},
        {"old": "|'ll"},
        {"old": r"\p{L}+", "new": r"[\p{L}\p{M}]+"},
        {"old": r"\p{L}+", "new": r"\p{L}{1,64}"},
        {"old": r"\p{N}{", "new": r"\d{"},
        {"old": r"[\r\n]*", "new": r"[\r\n/]*"},
        {"old": r"|\s+(?!\S)"},
        {"new": r"\p{Thai}+|"},
        {"new": r"https?://\S+|"},
        {"behavior": "Contiguous"},
        {"normalizer": {"type": "NFC"}},
        {"normalizer": {"type": "Strip", "strip_left": False, "strip_right": True}},
        {"normalizer": {"type": "Replace", "pattern": {"String": "colour"}, "content": "color"}},
        {"normalizer": {"type": "Precompiled", "precompiled_charsmap": None}},
    ]:
        (folder / SAVED).write_text(original)
        respell(folder, **near_miss)
        assert "match none" in refusal(folder), near_miss


def test_ignoring_merges_counts_only_if_it_changes_a_token(folder):
    make_model(folder, "llama", tokenizer="gpt-2")
    edit(folder / SAVED, model=saved(folder)["model"] | {"ignore_merges": True})
    assert "ignore_merges" in refusal(folder)
    model = saved(folder)["model"]
    model["vocab"] = {text: id for text, id in model["vocab"].items() if id < 257}
    edit(folder / SAVED, model=model | {"merges": model["merges"][:1]})
    assert_as_transformers(folder)


@pytest.mark.parametrize(("family", "kind"), [("gpt2", "gpt-2"), ("qwen3", "qwen2")])
def test_a_vocabulary_with_merges_gives_the_tokens_of_transformers(folder, family, kind):
    make_model(folder, family, tokenizer=kind)
    Tokenizer.from_file(str(folder / SAVED)).model.save(str(folder))
    edit(folder / "added_tokens.json", **make_tokenizer(kind).get_added_vocab())
    edit(folder / SETTINGS, without=["tokenizer_class", "backend"], add_bos_token=True)
    (folder / SAVED).unlink()
    assert_as_transformers(folder)
    (folder / "merges.txt").write_text("#version: 0.2\nnot there\n")
    assert "do not make a tokenizer" in refusal(folder)
    (folder / "merges.txt").unlink()
    assert "has no merges.txt" in refusal(folder)


@pytest.mark.parametrize(
    "options", [{}, {"add_dummy_prefix": False, "user_defined_symbols": ["<tool>", "▁▁"]}]
)
def test_a_sentencepiece_model_gives_the_tokens_of_its_own_library(folder, options):
    reference = with_sentencepiece(folder, **options)
    text = " " + TEXT + "żółć<tool>x     y"
    assert llama_tokens(converted(folder), text) == [1, *reference.encode(text)]


def test_pieces_merge_by_their_scores_and_not_their_ids(folder):
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    by_ids = with_sentencepiece(folder)
    model = ModelProto.FromString(by_ids.serialized_model_proto())
    for piece in model.pieces:
        piece.score = -1000 - piece.score
    (folder / "tokenizer.model").write_bytes(model.SerializeToString())
    expected = sentencepiece.SentencePieceProcessor(model_proto=model.SerializeToString()).encode(TEXT)
    assert llama_tokens(converted(folder), TEXT)[1:] == expected != by_ids.encode(TEXT)


def test_tokens_are_added_to_a_sentencepiece_model_as_in_transformers(folder):
    size = len(with_sentencepiece(folder, control_symbols=["<|turn|>"]))
    edit(folder / "added_tokens.json", **{"<new>": size})
    edit(folder / SETTINGS, eos_token="<stop>", legacy=True)
    assert_as_transformers(folder, "The<new>end<|turn|>again<stop>")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"model_type": "unigram"}, "Unigram"),
        ({"normalization_rule_name": "nmt_nfkc"}, "normalises"),
        ({"remove_extra_whitespaces": True}, "normalises"),
        ({"treat_whitespace_as_suffix": True}, "normalises"),
        ({"byte_fallback": False}, "<0x00>"),
    ],
)
def test_a_sentencepiece_model_that_llama_cpp_would_run_otherwise_is_refused(folder, options, words):
    with_sentencepiece(folder, **options)
    assert words in refusal(folder)


@pytest.mark.parametrize("contents", [b"", b"IQ== 0\nIg== 1\n"])
def test_another_file_under_the_name_of_a_sentencepiece_model_is_refused(folder, contents):
    with_sentencepiece(folder)
    (folder / "tokenizer.model").write_bytes(contents)
    assert "no SentencePiece model" in refusal(folder)


def test_code_llama_stops_at_the_end_of_an_infill(folder):
    with_sentencepiece(folder, control_symbols=["▁<PRE>", "▁<MID>", "▁<SUF>", "▁<EOT>"])
    (folder / SETTINGS).write_text(json.dumps({"tokenizer_class": "CodeLlamaTokenizer"}))
    assert_as_transformers(folder, "def area(")
    expected = transformers.AutoTokenizer.from_pretrained(folder).eot_id
    assert field(folder / "m.gguf", "tokenizer.ggml.eot_token_id") == expected


def test_an_adapter_brings_its_tokenizer_in_the_older_files(folder, tmp_path):
    import peft

    reference = with_sentencepiece(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path / "lora")
    shutil.copy(folder / "tokenizer.model", tmp_path / "lora")
    edit(tmp_path / "lora" / SETTINGS, tokenizer_class="LlamaTokenizer", eos_token="<stop>")
    path = converted(folder, adapter=tmp_path / "lora")
    assert field(path, "tokenizer.ggml.eos_token_id") == len(reference)
    assert field(path, "general.name") == "model + lora"
