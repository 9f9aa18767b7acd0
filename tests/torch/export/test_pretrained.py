"""The export command on folders that transformers saved."""

import json

import onnx
import onnxruntime
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from tests.torch.export.test_entry import assert_matches

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
TEXT = {"input_ids": ["batch", "sequence"], "attention_mask": ["batch", "sequence"]}


def bert(kind=tf.BertModel, **options):
    return kind(tf.BertConfig(vocab_size=50, **SMALL), **options)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"


@pytest.fixture
def export(cli, folder):
    return lambda *options: cli("export", folder, "--json", *options)


def shapes(ports):
    return {port["name"]: port["shape"] for port in ports}


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_text_classifier_takes_ids_masks_and_segments(folder, export):
    bert(tf.BertForSequenceClassification).save_pretrained(folder)
    report = export().json
    assert report["output"] == str(folder.with_suffix(".onnx"))
    assert shapes(report["inputs"]) == TEXT | {"token_type_ids": ["batch", "sequence"]}
    assert shapes(report["outputs"]) == {"logits": ["batch", 2]}


def test_a_language_model_has_no_cache_and_stores_its_tied_embedding_once(folder, export):
    model = tf.LlamaForCausalLM(tf.LlamaConfig(vocab_size=50, tie_word_embeddings=True, **SMALL)).eval()
    model.bfloat16().save_pretrained(folder)
    report = export().json
    assert shapes(report["inputs"]) == TEXT
    assert shapes(report["outputs"]) == {"logits": ["batch", "sequence", 50]}
    assert sum(50 in tensor.dims for tensor in onnx.load(report["output"]).graph.initializer) == 1
    model = tf.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for length in (1, 40):
        ids = torch.randint(50, (1, length))
        assert_matches(
            report["output"], model(ids).logits, input_ids=ids, attention_mask=torch.ones_like(ids)
        )


def test_a_vision_transformer_takes_other_image_sizes(folder, export):
    tf.ViTForImageClassification(tf.ViTConfig(image_size=32, patch_size=8, **SMALL)).save_pretrained(folder)
    assert shapes(export().json["inputs"]) == {"pixel_values": ["batch", 3, "height", "width"]}


def test_an_encoder_and_decoder_takes_both_sequences(folder, export):
    config = tf.T5Config(vocab_size=50, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    tf.T5ForConditionalGeneration(config).save_pretrained(folder)
    assert shapes(export().json["outputs"]) == {"logits": ["batch", "decoder_sequence", 50]}


def test_fixing_one_shape_fixes_the_inputs_that_share_its_axes(cli, folder):
    bert().save_pretrained(folder)
    outcome = cli("export", folder, "--shape", "input_ids=1x12")
    assert outcome.status == 0
    assert outcome.stdout.count("[1, 12]") == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--shape", "input_id=1x12"], "Did you mean 'input_ids'"),
        (["--shape", "input_ids=12"], "does not fit"),
        (["--shape", "input_ids=1x12", "--shape", "attention_mask=1x13"], "does not fit"),
        (["--shape", "input_ids=0x12"], "not a shape"),
        (["--opset", "9"], "14 to 20"),
    ],
)
def test_wrong_usage_gives_status_2(folder, export, options, message):
    bert().save_pretrained(folder)
    outcome = export(*options)
    assert outcome.status == 2
    assert message in outcome.stderr


def test_a_head_and_pooler_without_weights_are_left_off_and_reported(folder, export):
    bert(add_pooling_layer=False).save_pretrained(folder)
    for architecture in ("BertForMaskedLM", "BertModel"):
        edit_config(folder, architectures=[architecture])
        report = export("--force").json
        assert list(shapes(report["outputs"])) == ["last_hidden_state"]
        assert "lacks these weights" in report["notes"][0]


def test_a_missing_weight_is_an_error_and_a_spare_one_a_note(folder, export):
    bert().save_pretrained(folder)
    weights = load_file(folder / "model.safetensors") | {"spare.weight": torch.ones(1)}
    save_file(weights, folder / "model.safetensors")
    assert "spare.weight" in export().json["notes"][0]
    del weights["encoder.layer.0.output.dense.bias"]
    save_file(weights, folder / "model.safetensors")
    outcome = export("--force")
    assert outcome.status == 1
    assert "encoder.layer.0.output.dense.bias" in outcome.stderr


@pytest.mark.parametrize(
    ("saved", "named", "message"),
    [
        ("BertForSequenceClassification", None, "classifier.weight"),
        ("BertForSequenceClassification", ["BertModel"], "classifier.weight"),
        ("BertForQuestionAnswering", ["BertForSequenceClassification"], "qa_outputs.weight"),
        ("BertForMaskedLM", ["Splade"], "cls.predictions"),
        ("BertModel", ["OwnBertForRanking"], "is a OwnBertForRanking"),
    ],
)
def test_dropping_a_trained_head_is_an_error(folder, export, saved, named, message):
    bert(getattr(tf, saved)).save_pretrained(folder)
    edit_config(folder, architectures=named)
    outcome = export()
    assert outcome.status == 1
    assert message in outcome.stderr


def test_a_pretraining_head_that_the_named_class_lacks_is_only_noted(folder, export):
    bert(tf.BertForPreTraining).save_pretrained(folder)
    edit_config(folder, architectures=["BertModel"])
    assert "cls.predictions" in export().json["notes"][0]


OWN_CODE = """
import pathlib, transformers
pathlib.Path({marker!r}).touch()

class Frozen(transformers.BertModel):
    def forward(self, input_ids):
        return {{"logits": self.embeddings.word_embeddings(input_ids) * int(input_ids.shape[1])}}
"""


def test_a_models_own_code_runs_only_on_request_and_a_mismatch_gives_status_3(folder, export, monkeypatch):
    monkeypatch.setattr(tf.dynamic_module_utils, "HF_MODULES_CACHE", str(folder.parent / "modules"))
    marker = folder.parent / "ran"
    bert().save_pretrained(folder)
    (folder / "own.py").write_text(OWN_CODE.format(marker=str(marker)))
    edit_config(folder, architectures=["Frozen"], auto_map={"AutoModel": "own.Frozen"})
    refused = export()
    assert (refused.status, marker.exists()) == (1, False)
    assert "--trust-remote-code" in refused.stderr
    trusted = export("--trust-remote-code")
    assert (trusted.status, marker.exists()) == (3, True)
    assert "input_ids=1x13: the output 'logits' (1x13x16)" in trusted.stderr
    assert not folder.with_suffix(".onnx").exists()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"notes.txt": ""}, "no config.json"),
        ({"config.json": "{"}, "config.json is not valid JSON"),
        ({"config.json": '{"model_type": "unheard-of"}'}, "unheard-of"),
        ({"config.json": '{"model_type": "bert"}'}, "lacks weights"),
    ],
)
def test_a_folder_that_holds_no_model_is_refused(folder, export, files, message):
    folder.mkdir()
    for name, text in files.items():
        (folder / name).write_text(text)
    save_file({"weight": torch.ones(2)}, folder / "model.safetensors")
    outcome = export()
    assert outcome.status == 1
    assert message in outcome.stderr


def test_bare_weights_are_refused_with_a_remedy(cli, tmp_path):
    save_file({"weight": torch.ones(1)}, tmp_path / "bare.safetensors")
    assert "call export_onnx" in cli("export", tmp_path / "bare.safetensors").stderr


def test_an_old_auto_map_on_a_built_in_model_is_no_remote_code(folder, export):
    bert().save_pretrained(folder)
    (folder / "old.py").write_text("raise SystemExit('this must not run')")
    edit_config(folder, auto_map={"AutoConfig": "old.OldConfig", "AutoModel": "old.BertModel"})
    assert "last_hidden_state" in shapes(export().json["outputs"])


@pytest.mark.parametrize("family", ["GPT2", "Llama", "Roberta"])
def test_padding_on_the_left_moves_no_token_and_other_rows_are_as_torch_gives_them(folder, export, family):
    config = getattr(tf, f"{family}Config")(
        vocab_size=50, is_decoder=True, pad_token_id=1, initializer_range=0.5, **SMALL
    )
    model = tf.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder)
    report = export().json
    assert shapes(report["inputs"]).keys() - {"token_type_ids"} == TEXT.keys()
    ids = torch.randint(3, 50, (1, 5))
    padded = {
        "input_ids": torch.tensor([[1, 1, 1, *ids[0]], [*ids[0], 1, 1, 1]]),
        "attention_mask": torch.tensor([[0] * 3 + [1] * 5, [1] * 5 + [0] * 3]),
        "token_type_ids": torch.zeros(2, 8, dtype=torch.int64),
    }
    feeds = {port["name"]: padded[port["name"]].numpy() for port in report["inputs"]}
    (logits,) = onnxruntime.InferenceSession(report["output"]).run(None, feeds)
    for row in (logits[0, 3:], logits[1, :5]):
        torch.testing.assert_close(torch.from_numpy(row), model(ids).logits[0], atol=1e-3, rtol=1e-3)
