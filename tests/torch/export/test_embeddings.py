"""Models of sentence-transformers, against that library."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
import transformers as tf

import weightsmith as ws
from tests.torch.export.test_pretrained import SMALL
from weightsmith.core.errors import InputError

st = pytest.importorskip("sentence_transformers")
modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{index}" for index in range(96))]
TEXTS = ["w1", "w2 w3 w4 w5 w6", " ".join(WORDS[5:45])]
WIDTH = SMALL["hidden_size"]
MODELS = {
    "bert": lambda **more: tf.BertModel(tf.BertConfig(vocab_size=len(WORDS), **SMALL, **more)),
    "llama": lambda: tf.LlamaForCausalLM(tf.LlamaConfig(vocab_size=len(WORDS), **SMALL)),
    "t5": lambda: tf.T5ForConditionalGeneration(
        tf.T5Config(vocab_size=len(WORDS), d_model=WIDTH, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    ),
}


def save(folder, *steps, family="bert", side="right", config=None, **options):
    torch.manual_seed(0)
    base = folder.with_name(f"{folder.name}_base")
    MODELS[family](**config or {}).save_pretrained(base)
    names = ["input_ids", "attention_mask", *["token_type_ids"] * (family == "bert")]
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    tf.BertTokenizer(vocabulary, padding_side=side, model_input_names=names).save_pretrained(base)
    model = st.SentenceTransformer(modules=[modules.Transformer(str(base)), *steps], device="cpu", **options)
    for weight in (weight for step in steps for weight in step.parameters()):
        weight.data.uniform_(0.1, 1).mul_(0.3)
    model.save(str(folder), create_model_card=False)
    return folder


def edit(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def embed(folder):
    """Embed as a client would, from nothing but the exported folder."""
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    tokens = tf.AutoTokenizer.from_pretrained(folder)(
        TEXTS, padding=True, truncation=True, return_tensors="np"
    )
    return session.run(
        ["sentence_embedding"], {each.name: tokens[each.name] for each in session.get_inputs()}
    )[0]


def assert_embeds_as_the_library(source, reference=None, **options):
    report = ws.export(source, output := source.with_name("out"), **options)
    assert [port.name for port in report.outputs] == ["last_hidden_state", "sentence_embedding"]
    expected = (reference or st.SentenceTransformer(str(source), device="cpu")).encode(TEXTS)
    np.testing.assert_allclose(embed(output), expected, atol=1e-5)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return save(tmp_path_factory.mktemp("embedder") / "m", modules.Pooling(WIDTH), modules.Normalize())


@pytest.fixture
def folder(plain, tmp_path):
    return shutil.copytree(plain, tmp_path / "m")


@pytest.mark.parametrize(("family", "side"), [("bert", "right"), ("llama", "left"), ("t5", "right")])
def test_every_mode_of_pooling_is_the_librarys(family, side, tmp_path):
    pooling = modules.Pooling(WIDTH, modules.Pooling.POOLING_MODES[::-1])
    assert_embeds_as_the_library(save(tmp_path / "m", pooling, family=family, side=side))


def test_every_module_that_follows_is_the_librarys(tmp_path):
    steps = [
        modules.WeightedLayerPooling(WIDTH, num_hidden_layers=1, layer_start=0),
        modules.Pooling(WIDTH),
        modules.Dense(WIDTH, 12),
        modules.Dropout(0.5),
        modules.Dense(12, 8, bias=False, activation_function=torch.nn.GELU(), use_residual=True),
        modules.LayerNorm(8),
        modules.Normalize(),
    ]
    source = save(tmp_path / "m", *steps, config={"output_hidden_states": True}, truncate_dim=6)
    assert_embeds_as_the_library(source)


def test_an_old_layout_keeps_its_pooling_and_its_length_limit(folder):
    (inner := folder / "0_Transformer").mkdir()
    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        (folder / name).rename(inner / name)
    (folder / "sentence_bert_config.json").unlink()
    (inner / "sentence_bert_config.json").write_text('{"max_seq_length": 9, "do_lower_case": true}')
    flags = {
        "word_embedding_dimension": WIDTH,
        "pooling_mode_mean_tokens": True,
        "pooling_mode_cls_token": True,
    }
    (folder / "1_Pooling/config.json").write_text(json.dumps(flags))
    first = {"path": inner.name, "type": "sentence_transformers.models.Transformer"}
    edit(folder / "modules.json", lambda listed: [listed[0] | first, *listed[1:]])
    assert_embeds_as_the_library(folder)


def test_an_adapter_brings_its_own_modules(folder, tmp_path):
    peft = pytest.importorskip("peft")
    steps = [modules.Transformer(str(folder)), modules.Pooling(WIDTH, "max"), modules.Dense(WIDTH, 4)]
    tuned = st.SentenceTransformer(modules=steps, device="cpu")
    tuned.add_adapter(peft.LoraConfig(target_modules=["value"], init_lora_weights=False))
    tuned.save(str(tmp_path / "lora"), create_model_card=False)
    assert_embeds_as_the_library(folder, tuned, adapter=tmp_path / "lora")
    assert json.loads((tmp_path / "out/1_Pooling/config.json").read_text())["pooling_mode"] == "max"
    ws.convert(folder, tmp_path / "merged", adapter=tmp_path / "lora")
    merged = st.SentenceTransformer(str(tmp_path / "merged"), device="cpu")
    np.testing.assert_allclose(merged.encode(TEXTS), tuned.encode(TEXTS), atol=1e-5)


def test_an_earlier_embedders_modules_do_not_outlive_it(plain, tmp_path):
    ws.export(plain, tmp_path / "out")
    ws.export(plain.with_name("m_base"), tmp_path / "out", force=True)
    assert not (tmp_path / "out/modules.json").exists()


@pytest.mark.parametrize(
    ("file", "change", "named"),
    [
        (
            "modules.json",
            lambda old: [*old, {"path": "3", "type": "sentence_transformers.models.LSTM"}],
            "LSTM",
        ),
        ("modules.json", lambda old: [old[0], old[1] | {"type": "own.Pooling"}], r"own\.Pooling"),
        ("modules.json", lambda old: [old[0], old[2]], "reads sentence_embedding"),
        ("modules.json", lambda old: {"a": 1}, "must list modules"),
        ("1_Pooling/config.json", lambda old: old | {"pooling_mode": "median"}, "median"),
        ("1_Pooling/config.json", lambda old: old | {"include_prompt": False}, "include_prompt"),
        ("sentence_bert_config.json", lambda old: old | {"config_args": {"is_decoder": True}}, "config_args"),
        (
            "sentence_bert_config.json",
            lambda old: old | {"modality_config": {"message": {}}},
            "chat template",
        ),
        ("sentence_bert_config.json", lambda old: old | {"processing_kwargs": {"text": {}}}, "processing_kw"),
    ],
)
def test_what_a_graph_cannot_do_as_the_library_does_is_refused_by_name(folder, file, change, named):
    edit(folder / file, change)
    with pytest.raises(InputError, match=named):
        ws.export(folder)


def test_a_folder_is_pruned_and_quantised_from_plain_text_and_still_embeds(plain, tmp_path):
    words = np.random.default_rng(0).choice(WORDS[5:], 1500)
    (text := tmp_path / "text.txt").write_text(" ".join(words))
    ws.export(plain, tmp_path / "e")
    ws.prune(tmp_path / "e", channels=True, sparsity=0.25, no_calibration=True)
    report = ws.quantize(tmp_path / "e_pruned", precision="int8", text=text)
    assert {each.name: each for each in report.run.outputs}["sentence_embedding"].relative_error < 0.1
    np.testing.assert_allclose(embed(tmp_path / "e_pruned_int8"), embed(tmp_path / "e_pruned"), atol=0.05)
