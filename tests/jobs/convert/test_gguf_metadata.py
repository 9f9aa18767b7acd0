"""What a GGUF file says beside its tensors and tokens: name, licence, sampling and pooling."""

import json

import gguf
import numpy as np
import pytest
import transformers
from tokenizers import Tokenizer, processors

import weightsmith as ws
from tests.formats.gguf_files import converted, edit, field, refusal
from tests.formats.llama_cpp import ask_server, llama_tokens, make_model, make_tokenizer
from tests.formats.lora import adapted

SENTENCE = "The owner didn't sell 1234567 crêpes."
PREFIX = "sentence_transformers.models."


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"


def test_the_name_is_that_of_the_folder_or_repository_and_never_a_path(tmp_path, monkeypatch):
    make_model(folder := tmp_path / "models--owner--Tiny-1.5B/snapshots/0123abc", "llama")
    edit(folder / "config.json", _name_or_path=str(folder))
    assert field(converted(folder), "general.name") == "Tiny-1.5B"
    monkeypatch.chdir(folder.rename(tmp_path / "my-1.5B"))
    for source in (".", "model.safetensors"):
        ws.convert(source, path := tmp_path / "m.gguf", force=True)
        assert field(path, "general.name") == "my-1.5B"
        assert bytes(tmp_path) not in path.read_bytes()


def test_a_name_does_not_change_how_llama_cpp_tokenizes(tmp_path):
    make_model(folder := tmp_path / "taught-by-Phi-3", "llama")
    assert llama_tokens(converted(folder), "<tool>  a") == make_tokenizer("llama-bpe").encode("<tool>  a")


@pytest.mark.parametrize(
    ("card", "expected"),
    [
        ("---\nlicense: apache-2.0\n---\n# A model", ["apache-2.0", None, None]),
        ("---\r\nlicense: [mit, gemma]\r\nlicense_link: /home/me/L\r\n---\r\n", ["mit,gemma", None, None]),
        (
            "---\nlicense: other\nlicense_name: own\nlicense_link: https://a.b\n---",
            ["other", "own", "https://a.b"],
        ),
        ("--- \nlicense: MIT \n--- \n", ["mit", None, None]),
        ("# A model\nlicense: mit", [None] * 3),
        ("---\nlicense: [\n---\n", [None] * 3),
    ],
)
def test_the_licence_is_the_model_cards(folder, card, expected):
    make_model(folder, "llama")
    (folder / "README.md").write_bytes(card.encode())
    path = converted(folder)
    assert [field(path, f"general.license{key}") for key in ("", ".name", ".link")] == expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (
            {"do_sample": True, "temperature": 0.6, "top_k": 20, "repetition_penalty": 1.1},
            {"temperature": 0.6, "top_k": 20, "top_p": 1, "min_p": 0, "repeat_penalty": 1.1},
        ),
        ({"do_sample": False, "temperature": 0.6}, {"temperature": 0}),
    ],
)
def test_llama_cpp_samples_by_the_generation_config(folder, settings, expected):
    make_model(folder, "llama")
    assert field(converted(folder), "general.sampling.temp") is None
    edit(folder / "generation_config.json", **settings)
    used = ask_server(converted(folder), "/props")["default_generation_settings"]["params"]
    assert {key: used[key] for key in expected} == pytest.approx(expected)


def test_a_sampling_setting_that_is_no_number_is_refused(folder):
    make_model(folder, "llama")
    edit(folder / "generation_config.json", top_p="high")
    assert 'top_p is "high"' in refusal(folder)


def test_a_quantised_file_has_the_same_metadata_and_the_label_that_was_asked_for(folder):
    make_model(folder, "llama")  # its rows are too short for Q2_K
    (folder / "README.md").write_text("---\nlicense: mit\n---\n")
    edit(folder / "generation_config.json", do_sample=True)
    ws.quantize(folder, folder / "q.gguf", precision="q2_k", no_calibration=True)
    floats, rounded = (
        {key: each.contents() for key, each in gguf.GGUFReader(path).fields.items()}
        for path in (converted(folder), folder / "q.gguf")
    )
    assert rounded == floats | {"general.file_type": gguf.LlamaFileType.MOSTLY_Q2_K}


def make_embedder(folder, family="qwen3", modules=("Transformer", "Pooling", "Normalize"), **pooling):
    """As published: no head, and a token after each text that is not the one that ends a chat."""
    make_model(folder, family).model.save_pretrained(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    end = [("<|turn|>", tokenizer.token_to_id("<|turn|>"))]
    tokenizer.post_processor = processors.TemplateProcessing(single="$A <|turn|>", special_tokens=end)
    tokenizer.save(str(folder / "tokenizer.json"))
    edit(folder / "tokenizer_config.json", pad_token="</s>")
    listed = [
        {"idx": n, "name": str(n), "path": f"{n}_{kind}" if n else "", "type": PREFIX + kind}
        for n, kind in enumerate(modules)
    ]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "1_Pooling").mkdir()
    edit(folder / "1_Pooling/config.json", word_embedding_dimension=64, **pooling)


@pytest.mark.parametrize(
    ("family", "pooling"),
    [
        ("qwen3", {"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False}),
        ("llama", {"pooling_mode": "mean"}),
        ("mistral", {"pooling_mode_cls_token": True}),
    ],
)
def test_llama_cpp_gives_the_vector_of_sentence_transformers(folder, family, pooling):
    from sentence_transformers import SentenceTransformer

    make_embedder(folder, family, **pooling)
    answer = ask_server(converted(folder), "/v1/embeddings", {"input": SENTENCE}, ["--embeddings"])
    vector = answer["data"][0]["embedding"]
    np.testing.assert_allclose(vector, SentenceTransformer(str(folder)).encode(SENTENCE), atol=1e-3)


@pytest.mark.parametrize(
    ("name", "fields", "words"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "weightedmean"}, "weightedmean"),
        ("1_Pooling/config.json", {"pooling_mode_max_tokens": True, "pooling_mode_cls_token": True}, "max"),
        ("1_Pooling/config.json", {"include_prompt": False}, "include_prompt"),
        ("config_sentence_transformers.json", {"default_prompt_name": "query"}, "default_prompt_name"),
        ("config_sentence_transformers.json", {"truncate_dim": 8}, "truncate_dim"),
        ("sentence_bert_config.json", {"do_lower_case": True}, "do_lower_case"),
        ("sentence_bert_config.json", {"modality_config": {"message": {}}}, "chat template"),
        ("sentence_bert_config.json", {"config_args": {"is_causal": False}}, "config_args"),
    ],
)
def test_an_embedder_that_llama_cpp_would_run_otherwise_is_refused(folder, name, fields, words):
    make_embedder(folder)
    edit(folder / "config_sentence_transformers.json", prompts={"query": "Query: "})
    edit(folder / name, **fields)
    assert words in refusal(folder)


def test_an_embedder_with_a_dense_layer_is_refused(folder):
    make_embedder(folder, modules=("Transformer", "Pooling", "Dense"))
    assert "Dense" in refusal(folder)


def test_a_reranker_is_written_as_its_language_model(folder):
    make_model(folder, "qwen3")
    listed = [{"path": "", "type": PREFIX + "Transformer"}, {"path": "1", "type": PREFIX + "LogitScore"}]
    (folder / "modules.json").write_text(json.dumps(listed))
    assert "no score" in " ".join(ws.convert(folder, path := folder / "m.gguf").notes)
    assert field(path, "qwen3.pooling_type") is None


def test_the_pooling_is_the_adapters(folder, tmp_path):
    make_embedder(folder, pooling_mode="mean")
    make_embedder(lora := tmp_path / "lora", pooling_mode="lasttoken")
    adapted(transformers.AutoModel.from_pretrained(folder), lora)
    (lora / "model.safetensors").unlink()
    ws.convert(folder, path := tmp_path / "m.gguf", adapter=lora)
    assert field(path, "qwen3.pooling_type") == gguf.PoolingType.LAST
