import onnx
import pytest
import torch

from tests.torch.export.test_entry import Calling, assert_matches
from weightsmith.core.errors import UsageError
from weightsmith.torch import custom_operator, export_onnx


@custom_operator("acme::soft_clip", version=2)
def soft_clip(x, *, limit=1.0, mode="tanh"):
    return limit * getattr(torch, mode)(x / limit)


def test_a_custom_operator_is_one_node_that_stock_onnxruntime_runs(tmp_path):
    model = Calling(lambda x: soft_clip(x + 1, limit=2.0).transpose(0, 1))
    report = export_onnx(model, torch.randn(2, 4), tmp_path / "m.onnx")
    proto = onnx.load(report.output)
    onnx.checker.check_model(proto, full_check=True)
    (node,) = (node for node in proto.graph.node if node.domain)
    assert (node.domain, node.op_type) == ("acme", "soft_clip")
    assert {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute} == {
        "limit": 2,
        "mode": b"tanh",
    }
    assert {each.domain: each.version for each in proto.opset_import} == {"": 17, "acme": 2}
    x = torch.randn(5, 9)
    assert_matches(report.output, 2 * torch.tanh((x + 1) / 2).T, x=x)


@pytest.mark.parametrize("simplify", [False, True])
def test_each_use_computes_with_its_own_attributes(tmp_path, simplify):
    model = Calling(lambda x: soft_clip(x) + soft_clip(x, limit=0.25, mode="sin") + soft_clip(-2 * x))
    report = export_onnx(model, torch.randn(2, 4), tmp_path / "m.onnx", simplify=simplify)
    assert report.custom_nodes == {"acme::soft_clip": 3}
    assert len(onnx.load(report.output).functions) == 2
    x = torch.randn(3, 7)
    assert_matches(report.output, x.tanh() + (4 * x).sin() / 4 + (-2 * x).tanh(), x=x)


def test_a_reference_may_return_several_tensors_and_use_other_operators(tmp_path):
    @custom_operator("acme::both")
    def both(x, *, axes):
        return soft_clip(x), x.sum(axes, keepdim=True)

    report = export_onnx(
        Calling(lambda x: torch.mul(*both(x, axes=[1]))), torch.randn(2, 4), tmp_path / "m.onnx"
    )
    assert report.custom_nodes == {"acme::both": 1}
    x = torch.randn(3, 7)
    assert_matches(report.output, x.tanh() * x.sum(1, keepdim=True), x=x)


def test_a_plugin_is_written_without_its_body(tmp_path):
    plugin = custom_operator("Double_TRT", body=False)(lambda x: x * 2)
    report = export_onnx(Calling(plugin), torch.randn(2, 4), tmp_path / "m.onnx")
    proto = onnx.load(report.output)
    assert [(node.domain, node.op_type) for node in proto.graph.node] == [("", "Double_TRT")]
    assert not proto.functions
    assert [each.domain for each in proto.opset_import] == [""]
    assert "plugin itself was not run" in report.notes[0]


def test_outside_an_export_the_reference_runs_and_has_gradients():
    x = torch.zeros(3, requires_grad=True)
    soft_clip(x).sum().backward()
    assert x.grad.tolist() == [1, 1, 1]


@pytest.mark.parametrize("name", ["no_domain", "aten::relu", "a::b::c", ""])
def test_a_bad_name_is_refused(name):
    with pytest.raises(UsageError, match="your_domain::op_type"):
        custom_operator(name)


@pytest.mark.parametrize(
    ("call", "message"),
    [(lambda op, x: op(x, 2.0), "Input 1 of acme::scale"), (lambda op, x: op(x, x, by=x), "attribute 'by'")],
)
def test_inputs_and_attributes_are_not_confused(tmp_path, call, message):
    scale = custom_operator("acme::scale")(lambda x, y, *, by=1: x * y * by)
    with pytest.raises(UsageError, match=message):
        export_onnx(Calling(lambda x: call(scale, x)), torch.randn(2), tmp_path / "m.onnx")
