"""Adapters on the tied tables of other families than Llama's, each of which names them in its own way."""

import pytest
import torch
import transformers as tf

import weightsmith as ws
from tests.formats.llama_cpp import randomised
from tests.formats.lora import TOKENS, adapted, assert_close, loaded

LAYERS = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
PAIR = {"d_model": 16} | {
    f"{side}coder_{key}": value
    for side in ("en", "de")
    for key, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 16}.items()
}
T5 = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
MARKS = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1)
GEMMA4 = {"vocab_size_per_layer_input": 50, "hidden_size_per_layer_input": 4, "num_key_value_heads": 1}
FAMILIES = {
    "gemma4_text": (tf.AutoModelForCausalLM, LAYERS | GEMMA4 | {"head_dim": 8, "global_head_dim": 8}),
    "biogpt": (tf.AutoModelForCausalLM, LAYERS),
    "bert": (tf.AutoModelForMaskedLM, LAYERS),
    "t5": (tf.AutoModelForSeq2SeqLM, T5),
    "bart": (tf.AutoModelForSeq2SeqLM, PAIR),
    "whisper": (tf.AutoModelForSpeechSeq2Seq, PAIR | MARKS | {"max_source_positions": 4, "num_mel_bins": 4}),
}
QUERIES = {"target_modules": r".*\.(q|q_proj|query)"}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def saved(family, folder):
    auto, sizes = FAMILIES[family]
    randomised(auto.from_config(tf.AutoConfig.for_model(family, vocab_size=50, **sizes))).save_pretrained(
        folder
    )
    return auto.from_pretrained(folder, attn_implementation="eager")


@torch.no_grad()
def logits(model):
    inputs = {"input_ids": TOKENS}
    if model.config.model_type == "whisper":
        inputs = {"input_features": torch.linspace(-1, 1, 32).reshape(1, 4, 8)}
    return model(**inputs, **{"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}).logits


def assert_merges(reference, tmp_path, auto):
    ws.convert(tmp_path / "base", tmp_path / "merged", adapter=tmp_path / "lora")
    assert_close(logits(loaded(tmp_path / "merged", auto)), logits(reference))


@pytest.mark.parametrize("family", ["gemma4_text", "biogpt"])
@pytest.mark.parametrize(
    "settings", [QUERIES | {"modules_to_save": ["embed_tokens"]}, {"target_modules": ["embed_tokens"]}]
)
def test_a_decoders_head_is_untied_under_its_own_name(tmp_path, family, settings):
    reference = adapted(saved(family, tmp_path / "base"), tmp_path / "lora", **settings)
    assert_merges(reference, tmp_path, tf.AutoModelForCausalLM)


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_an_encoders_table_that_parts_from_the_shared_one_is_refused(tmp_path, family):
    adapted(saved(family, tmp_path / "base"), tmp_path / "lora", modules_to_save=["embed_tokens"], **QUERIES)
    with pytest.raises(ws.WeightsmithError, match="apart from a table that is tied"):
        ws.convert(tmp_path / "base", tmp_path / "merged", adapter=tmp_path / "lora")


@pytest.mark.parametrize("family", ["bert", "t5", "bart", "whisper", "biogpt"])
def test_a_resized_vocabulary_reaches_every_table_and_bias(tmp_path, family):
    (base := saved(family, tmp_path / "base")).resize_token_embeddings(53, mean_resizing=False)
    reference = adapted(base, tmp_path / "lora", **QUERIES)
    reference.save_pretrained(tmp_path / "lora", save_embedding_layers=True)
    assert_merges(reference, tmp_path, FAMILIES[family][0])


def test_a_base_that_was_saved_bare_is_untied_as_the_model_that_was_trained(tmp_path):
    config = tf.LlamaConfig(vocab_size=50, tie_word_embeddings=True, **LAYERS)
    randomised(tf.AutoModel.from_config(config)).save_pretrained(tmp_path / "base")
    base = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "base", attn_implementation="eager")
    reference = adapted(base, tmp_path / "lora", target_modules=["embed_tokens"], task_type="CAUSAL_LM")
    assert_merges(reference, tmp_path, tf.AutoModelForCausalLM)


def test_a_classifier_whose_pooler_was_never_saved_is_refused(tmp_path):
    saved("bert", tmp_path / "base")
    base = tf.AutoModelForSequenceClassification.from_pretrained(
        tmp_path / "base", attn_implementation="eager"
    )
    adapted(base, tmp_path / "lora", task_type="SEQ_CLS")
    with pytest.raises(ws.WeightsmithError, match="pooler"):
        ws.convert(tmp_path / "base", tmp_path / "merged", adapter=tmp_path / "lora")
    reference = adapted(base, tmp_path / "lora", task_type="SEQ_CLS", modules_to_save=["pooler"])
    assert_merges(reference, tmp_path, tf.AutoModelForSequenceClassification)
