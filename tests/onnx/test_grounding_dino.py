import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from transformers.models.grounding_dino import modeling_grounding_dino as reference

from weightsmith.core.errors import InputError, UsageError
from weightsmith.onnx.grounding_dino import prepare, text_inputs

WORDS = {0: "[PAD]", 100: "[UNK]", 101: "[CLS]", 102: "[SEP]", 1012: ".", 1029: "?"}
WORDS |= {5: "car", 6: "traffic", 7: "light", 8: "##s"}
IMAGE = np.full((30, 40, 3), (255, 0, 51), np.uint8)


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    (folder / "vocab.txt").write_text(
        "\n".join(WORDS.get(index, f"[unused{index}]") for index in range(1030))
    )
    return folder


@given(st.lists(st.lists(st.sampled_from([5, 6, 7, 1012, 1029]), max_size=9), min_size=1, max_size=3))
def test_masks_and_positions_are_those_that_transformers_derives(bodies):
    inputs = text_inputs([[101, *body, 102] for body in bodies])
    masks, positions = reference.generate_masks_with_special_tokens_and_transfer_map(
        torch.tensor(inputs["input_ids"]), torch.tensor(reference.SPECIAL_TOKENS)
    )
    np.testing.assert_array_equal(inputs["text_token_mask"], masks)
    np.testing.assert_array_equal(inputs["position_ids"], positions)
    np.testing.assert_array_equal(inputs["attention_mask"], inputs["input_ids"] != 0)


def test_an_image_is_resized_and_normalised_and_a_caption_closed(vocabulary):
    inputs = prepare(IMAGE, " Car", tokenizer=vocabulary).inputs
    assert inputs["input_ids"].tolist() == [[101, 5, 1012, 102]]
    assert (inputs["img"].shape, inputs["img"].dtype) == ((1, 3, 800, 1067), np.float32)
    expected = [(1 - 0.485) / 0.229, -0.456 / 0.224, (0.2 - 0.406) / 0.225]
    np.testing.assert_allclose(inputs["img"][0, :, 0, 0], expected, rtol=1e-5)


def test_a_file_is_turned_upright_and_its_long_side_capped(vocabulary, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # on its side
    Image.new("L", (100, 10)).save(tmp_path / "wide.jpg", exif=exif)
    query = prepare(tmp_path / "wide.jpg", "car .", tokenizer=vocabulary)
    assert (query.image_size, query.inputs["img"].shape) == ((100, 10), (1, 3, 1333, 133))


def test_boxes_come_in_pixels_with_whole_phrases_best_first(vocabulary):
    query = prepare(IMAGE, "car . traffic lights .", tokenizer=vocabulary, size=(8, 8))
    logits = np.full((1, 3, 256), -np.inf, np.float32)
    logits[0, 0, 1], logits[0, 1, 5], logits[0, 2, 2] = 0, np.log(3), 9  # "car", "##s" and a period
    boxes = np.array([[[0.5, 0.5, 0.5, 0.5], [0, 1, 0.5, 1], [0.5, 0.5, 1, 1]]], np.float32)
    assert [(found.label, round(found.score, 4), found.box) for found in query.detections(logits, boxes)] == [
        ("traffic lights", 0.75, (0, 15, 10, 30)),
        ("car", 0.5, (10, 7.5, 30, 22.5)),
    ]
    with pytest.raises(InputError, match="in that order"):
        query.detections(boxes, logits)


@pytest.mark.parametrize(("caption", "message"), [(" . ", "names nothing"), ("car " * 300, "303 tokens")])
def test_a_bad_caption_is_refused(vocabulary, caption, message):
    with pytest.raises(UsageError, match=message):
        prepare(IMAGE, caption, tokenizer=vocabulary)


def test_a_bad_image_or_tokenizer_is_refused(vocabulary, tmp_path):
    with pytest.raises(InputError, match="image cannot be read"):
        prepare(vocabulary / "vocab.txt", "car", tokenizer=vocabulary)
    (tmp_path / "vocab.txt").write_text("[UNK]\n[CLS]\n[SEP]\n.\n?")
    with pytest.raises(InputError, match="unlike bert-base-uncased"):
        prepare(IMAGE, "car", tokenizer=tmp_path)


def test_torch_is_never_imported(vocabulary):
    program = f"""
import sys, numpy
from weightsmith.onnx.grounding_dino import prepare
prepare(numpy.zeros((4, 4, 3), "uint8"), "car .", tokenizer={str(vocabulary)!r})
sys.exit("torch" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
