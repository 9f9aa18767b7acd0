import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from safetensors.torch import load_file

import weightsmith as ws
from tests.torch.export.authors_names import authors_names
from tests.torch.export.tiny_dino import tiny_grounding_dino
from weightsmith.core.errors import InputError
from weightsmith.onnx.grounding_dino import text_inputs
from weightsmith.sources.source import open_source
from weightsmith.torch.export.grounding_dino.checkpoint import load_authors_checkpoint
from weightsmith.torch.export.grounding_dino.names import weight_names

SHORT, LONG = [101, 500, 1012, 102], [101, 500, 501, 1012, 600, 1029, 700, 1012, 102]


@pytest.fixture(scope="module")
def model():
    return tiny_grounding_dino()


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dino") / "tiny"
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def report(folder):
    return ws.export(folder)


@pytest.fixture(scope="module")
def session(report):
    return onnxruntime.InferenceSession(report.output)


def test_the_graph_has_six_inputs_two_outputs_and_one_node_for_each_deformable_attention(report):
    assert {port.name: port.dtype for port in report.inputs} == {
        "img": "float32",
        "input_ids": "int64",
        "attention_mask": "bool",
        "position_ids": "int64",
        "token_type_ids": "int64",
        "text_token_mask": "bool",
    }
    assert {p.name: p.shape for p in report.outputs} == {
        "logits": ["batch", 12, 256],
        "boxes": ["batch", 12, 4],
    }
    assert [1, 3, 800, 1200] in [check.shapes["img"] for check in report.checks]
    proto = onnx.load(report.output)
    onnx.checker.check_model(proto)
    assert {each.domain: each.version for each in proto.opset_import} == {"": 17, "custom": 1}
    nodes = [node for node in proto.graph.node if node.domain]
    assert [(n.op_type, len(n.input), n.attribute[0].name) for n in nodes] == 3 * [
        ("ms_deform_attn", 5, "im2col_step")
    ]
    (function,) = proto.functions
    assert "GridSample" in {node.op_type for node in function.node}
    assert "GridSample" not in {node.op_type for node in proto.graph.node}


@pytest.mark.parametrize(
    ("size", "captions"), [((48, 96), [SHORT]), ((77, 51), [SHORT, LONG]), ((130, 64), [LONG])]
)
def test_the_graph_matches_transformers_at_sizes_that_the_export_never_saw(model, session, size, captions):
    image = torch.randn(len(captions), 3, *size, generator=torch.Generator().manual_seed(0))
    text = text_inputs(captions)
    logits, boxes = session.run(["logits", "boxes"], {"img": image.numpy(), **text})
    with torch.no_grad():
        expected = model(image, torch.tensor(text["input_ids"]), None, torch.tensor(text["attention_mask"]))
    np.testing.assert_allclose(logits, expected.logits, atol=1e-3, rtol=0)
    np.testing.assert_allclose(boxes, expected.pred_boxes, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("target", "domain", "op_type", "attributes"),
    [
        ("tensorrt", "", "MultiscaleDeformableAttnPlugin_TRT", []),
        ("tensorrt-v2", "", "MultiscaleDeformableAttnPlugin_TRT", ["plugin_version"]),
        ("mmdeploy", "mmdeploy", "MMCVMultiScaleDeformableAttention", ["im2col_step"]),
    ],
)
def test_a_target_gets_its_plugins_node_with_int32_shapes(
    folder, tmp_path, target, domain, op_type, attributes
):
    shapes = {"img": (1, 3, 64, 80), "input_ids": (1, 6)}
    report = ws.export(folder, tmp_path / "m.onnx", target=target, shape=shapes)
    proto = onnx.load(report.output)
    makers = {node.output[0]: node for node in proto.graph.node}
    nodes = [node for node in proto.graph.node if node.op_type == op_type]
    assert [(node.domain, [each.name for each in node.attribute]) for node in nodes] == 3 * [
        (domain, attributes)
    ]
    for name in nodes[0].input[1:3]:
        assert (makers[name].op_type, makers[name].attribute[0].i) == ("Cast", onnx.TensorProto.INT32)
    assert not proto.functions
    assert report.inputs[-1].shape == [1, 6, 6]
    assert f"{target} was not run" in report.notes[-1]
    assert any("deprecates" in note for note in report.notes) == (target == "tensorrt")
    assert [each.s for each in nodes[0].attribute if each.s] == [b"2"] * (target == "tensorrt-v2")


@pytest.mark.parametrize(("depths", "count"), [((2, 2, 6, 2), 938), ((2, 2, 18, 2), 1106)])
def test_every_weight_of_the_authors_swin_t_and_swin_b_has_a_place(depths, count):
    names = authors_names(depths)
    assert len(names) == count
    swin = transformers.SwinConfig(depths=list(depths), out_indices=[2, 3, 4])
    unplaced = ("relative_position_index", "bert.pooler", "transformer.decoder.bbox_embed")
    assert set(weight_names(transformers.GroundingDinoConfig(backbone_config=swin))) == {
        name for name in names if not any(part in name for part in unplaced)
    }


@pytest.fixture
def authors_weights(model, folder):
    saved = model.state_dict() | load_file(folder / "model.safetensors")
    placed = {old: torch.cat([saved[n] for n in new]) for old, new in weight_names(model.config).items()}
    names = authors_names((1, 2, 1), text_layers=1, encoder_layers=1, decoder_layers=2, levels=3)
    return {
        name: placed.get(name, placed.get(name.removeprefix("transformer.decoder."), torch.zeros(1)))
        for name in [*names, "label_enc.weight"]
    }


def load(weights, folder, prefix="module."):
    torch.save({"model": {prefix + name: weight for name, weight in weights.items()}}, folder / "m.pth")
    return load_authors_checkpoint(open_source(folder / "m.pth"))


@pytest.mark.parametrize("prefix", ["module.", ""])
def test_an_authors_checkpoint_gives_the_same_model_and_names_what_is_unused(
    model, authors_weights, tmp_path, prefix, notes
):
    loaded = load(authors_weights, tmp_path, prefix)
    inputs = torch.randn(1, 3, 64, 64), torch.tensor([LONG])
    with torch.no_grad():
        actual, expected = loaded.model(*inputs), model(*inputs)
    torch.testing.assert_close(actual.logits, expected.logits, atol=1e-4, rtol=0)
    torch.testing.assert_close(actual.pred_boxes, expected.pred_boxes, atol=1e-4, rtol=0)
    (note,) = notes
    assert "label_enc.weight" in note


def test_an_authors_checkpoint_clamps_boxes_at_their_constant(authors_weights, tmp_path):
    for name in authors_weights:
        if "bbox_embed" in name and ".layers.2." in name:  # each box starts near 0, and no layer moves it
            start = -20 if name.endswith("out_bbox_embed.layers.2.bias") else 0
            authors_weights[name] = torch.full_like(authors_weights[name], start)
    torch.save({"model": authors_weights}, tmp_path / "m.pth")
    report = ws.export(tmp_path / "m.pth", shape={"img": (1, 3, 64, 80), "input_ids": (1, 4)})
    feeds = {"img": np.ones((1, 3, 64, 80), np.float32), **text_inputs([SHORT])}
    (boxes,) = onnxruntime.InferenceSession(report.output).run(["boxes"], feeds)
    np.testing.assert_allclose(boxes, 1e-3, rtol=0.01)


@pytest.mark.parametrize("name", ["transformer.decoder.layers.1.norm3.bias", "transformer.level_embed"])
def test_a_missing_key_is_named_as_the_authors_name_it(authors_weights, tmp_path, name):
    del authors_weights[name]
    with pytest.raises(InputError, match=f"lacks {name}"):
        load(authors_weights, tmp_path)


def test_a_key_left_over_is_named(authors_weights, tmp_path):
    with pytest.raises(InputError, match=r"left over mask_head\.weight"):
        load(authors_weights | {"mask_head.weight": torch.ones(1)}, tmp_path)


def test_a_weight_of_the_wrong_shape_is_named(authors_weights, tmp_path):
    with pytest.raises(InputError, match=r"shapes do not fit.*enc_output\.bias"):
        load(authors_weights | {"transformer.enc_output.bias": torch.ones(3)}, tmp_path)
