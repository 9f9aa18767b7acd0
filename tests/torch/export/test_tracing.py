"""What a trace would get wrong in silence, or leave in a form that other verbs refuse."""

import onnx
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import weightsmith as ws
from tests.torch.export.test_entry import assert_matches
from weightsmith.torch import export_onnx


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("owner", [parametrizations, nn.utils])
@pytest.mark.parametrize("norm", ["weight_norm", "spectral_norm"])
def test_a_normalised_weight_is_stored_folded_and_the_model_keeps_its_own(tmp_path, owner, norm):
    wrap = getattr(owner, norm)
    model = nn.Sequential(wrap(nn.Conv1d(8, 16, 3)), nn.ReLU(), wrap(nn.Conv1d(16, 8, 1)))
    x = torch.randn(2, 8, 12)
    for _ in range(10):  # spectral norm finds its factor in training
        model(x)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    export_onnx(model, x, path := tmp_path / "m.onnx")
    graph = onnx.load(path).graph
    assert [node.op_type for node in graph.node] == ["Conv", "Relu", "Conv"]
    assert {each.name for each in graph.initializer} == {"0.weight", "0.bias", "2.weight", "2.bias"}
    torch.testing.assert_close(dict(model.state_dict()), before)
    assert_matches(path, model.eval()(x), input=x)
    model(x).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    assert len(ws.prune(path, sparsity=0.5).tensors) == 2


def test_a_checkpoint_with_a_backbone_is_not_taken_for_grounding_dino(tmp_path):
    torch.save({"backbone.0.weight": torch.ones(2, 2)}, tmp_path / "m.pth")
    with pytest.raises(ws.WeightsmithError, match="weights but not the model that they belong to"):
        ws.export(tmp_path / "m.pth")
