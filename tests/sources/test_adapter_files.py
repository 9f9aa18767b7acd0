"""What a merged model takes from its adapter's folder, and where it may go."""

import shutil

import pytest
import transformers as tf

import weightsmith as ws
from tests.formats.gguf_files import edit, field
from tests.formats.llama_cpp import make_model, make_tokenizer
from tests.formats.lora import adapted

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def folders(tmp_path):
    adapted(make_model(tmp_path / "base", "llama"), tmp_path / "lora")
    return tmp_path / "base", tmp_path / "lora", tmp_path / "out"


def save_tokenizer(folder, template=None, end=None):
    tokenizer = make_tokenizer("llama-bpe")
    tokenizer.chat_template = template
    tokenizer.add_special_tokens({"eos_token": end} if end else {})
    tokenizer.save_pretrained(folder)
    return tokenizer


@pytest.mark.parametrize("template", [{"default": "new", "rag": "new rag"}, "new", "inline"])
def test_the_adapters_templates_replace_all_of_the_bases(folders, template):
    base, lora, out = folders
    save_tokenizer(base, {"default": "old", "tool_use": "old tools"})
    save_tokenizer(lora, None if template == "inline" else template)
    if template == "inline":
        edit(lora / "tokenizer_config.json", chat_template=template)
    ws.convert(base, out)
    ws.convert(base, out, adapter=lora, force=True)
    assert tf.AutoTokenizer.from_pretrained(out).chat_template == template
    ws.convert(base, file := out.with_suffix(".gguf"), adapter=lora)
    assert field(file, "tokenizer.chat_template") == ("inline" if template == "inline" else "new")
    assert field(file, "tokenizer.chat_template.tool_use") is None


@pytest.mark.parametrize("has_generation_config", [True, False])
def test_generation_stops_at_the_adapters_end_token(folders, has_generation_config):
    base, lora, out = folders
    old = tf.AutoConfig.from_pretrained(base).eos_token_id
    new = save_tokenizer(lora, end="<stop>").eos_token_id
    if not has_generation_config:
        (base / "generation_config.json").unlink()
    ws.convert(base, out, adapter=lora)
    assert tf.AutoModelForCausalLM.from_pretrained(out).generation_config.eos_token_id == [new, old]
    ws.convert(base, file := out.with_suffix(".gguf"), adapter=lora)
    assert field(file, "tokenizer.ggml.eos_token_id") == new


def test_the_bases_template_stays_if_the_adapter_has_none(folders):
    base, lora, out = folders
    save_tokenizer(base, "old")
    save_tokenizer(lora)
    ws.convert(base, out, adapter=lora)
    assert tf.AutoTokenizer.from_pretrained(out).chat_template == "old"


def test_an_earlier_models_generation_config_does_not_outlive_it(folders):
    base, _, out = folders
    (base / "generation_config.json").unlink()
    tf.GenerationConfig(eos_token_id=5).save_pretrained(out)
    ws.convert(base, out, force=True)
    assert not (out / "generation_config.json").exists()


def test_a_classifier_pads_with_the_token_of_its_tokenizer(folders):
    base, lora, out = folders
    adapted(tf.AutoModelForSequenceClassification.from_pretrained(base), lora, task_type="SEQ_CLS")
    (tokenizer := make_tokenizer("llama-bpe")).pad_token = "<|turn|>"
    tokenizer.save_pretrained(lora)
    ws.convert(base, out, adapter=lora)
    assert tf.AutoConfig.from_pretrained(out).pad_token_id == tokenizer.pad_token_id


def test_a_grown_vocabulary_without_its_tokens_is_noted_or_refused(folders):
    base, lora, out = folders
    (model := tf.AutoModelForCausalLM.from_pretrained(base)).resize_token_embeddings(
        1024, mean_resizing=False
    )
    adapted(model, lora).save_pretrained(lora, save_embedding_layers=True)
    assert "no tokenizer" in " ".join(ws.convert(base, out, adapter=lora).notes)
    save_tokenizer(lora)
    (lora / "tokenizer.json").unlink()
    with pytest.raises(ws.WeightsmithError, match=r"no tokenizer\.json"):
        ws.convert(base, out, adapter=lora, force=True)


def test_the_adapters_generation_config_is_kept(folders):
    base, lora, out = folders
    tf.GenerationConfig(eos_token_id=[5, 6], do_sample=True, top_k=7).save_pretrained(lora)
    ws.convert(base, out, adapter=lora)
    assert tf.GenerationConfig.from_pretrained(out) == tf.GenerationConfig.from_pretrained(lora)


def test_an_end_token_that_the_model_has_no_row_for_is_refused(folders):
    base, lora, out = folders
    (tokenizer := make_tokenizer("llama-bpe")).add_tokens(list("①②③④"))
    tokenizer.add_special_tokens({"eos_token": "<stop>"})
    tokenizer.save_pretrained(lora)
    with pytest.raises(ws.WeightsmithError, match="save_embedding_layers"):
        ws.convert(base, out, adapter=lora)


@pytest.mark.parametrize(
    "write",
    [
        lambda base, out, **options: ws.convert(base, out, **options),
        lambda base, out, **options: ws.convert(base, out, force=True),
        lambda base, out, **options: ws.convert(base, out / "model.safetensors", **options),
        lambda base, out, **options: ws.quantize(base, out, scale=2**20, **options),
    ],
)
def test_a_merge_into_a_folder_that_holds_an_adapter_is_refused(folders, write):
    base, lora, out = folders
    before = sorted(shutil.copytree(lora, out).iterdir())
    with pytest.raises(ws.WeightsmithError, match="holds an adapter"):
        write(base, out, adapter=lora, force=True)
    assert sorted(out.iterdir()) == before


@pytest.mark.parametrize(
    ("trained_on", "fits"),
    [
        ("Owner/Chat", True),
        ("outputs/step-3/final", True),
        ("owner/plain", False),
        ("/cache/models--owner--plain/snapshots/0a1b", False),
    ],
)
def test_an_adapter_for_another_hub_model_merges_only_on_request(folders, cli, trained_on, fits):
    base, lora, out = folders
    cached = shutil.copytree(base, base.parent / "models--owner--chat/snapshots/0a1b")
    edit(lora / "adapter_config.json", base_model_name_or_path=trained_on)
    if not fits:
        with pytest.raises(ws.WeightsmithError, match=r"trained on owner/plain.*--any-base"):
            ws.convert(cached, out, adapter=lora)
    cli("convert", cached, "--adapter", lora, "-o", out, *([] if fits else ["--any-base"]))
    assert (out / "model.safetensors").is_file()
