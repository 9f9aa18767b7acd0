import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from transformers.pytorch_utils import Conv1D

from weightsmith.core.errors import InputError
from weightsmith.formats.statistics import open_statistics
from weightsmith.sources.source import open_source
from weightsmith.torch import calibrate
from weightsmith.torch.calibration.passes import gather_statistics


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("make", "shape", "axis"),
    [
        (lambda: nn.Linear(6, 4, bias=False), (5, 3, 6), -1),
        (lambda: Conv1D(4, 6), (5, 3, 6), -1),
        (lambda: nn.Conv1d(4, 4, 3, groups=4, padding=2, padding_mode="reflect", bias=False), (5, 4, 9), 1),
        (lambda: nn.Conv2d(4, 6, (3, 2), (2, 1), 1, (1, 2), groups=2, bias=False), (5, 4, 7, 8), 1),
        (lambda: nn.Conv2d(4, 6, 2, padding="same", bias=False), (4, 7, 8), 0),
        (lambda: nn.Conv3d(2, 3, 2, bias=False), (5, 2, 4, 4, 4), 1),
    ],
)
def test_a_layers_statistics_predict_the_power_of_its_outputs(make, shape, axis):
    module, x = make(), torch.randn(shape) + 0.5
    layer = gather_statistics(module, [x])["weight"]
    matrices = layer.layout.to_matrices(module.weight.detach().numpy())
    power = np.einsum("goi,gij,goj->go", matrices, layer.hessian, matrices).reshape(-1)
    np.testing.assert_allclose(
        power, module(x).detach().movedim(axis, 0).flatten(1).square().mean(1), rtol=1e-4
    )


def test_the_statistics_predict_the_kl_divergence_of_a_small_change():
    model = nn.Sequential(nn.Linear(8, 40), nn.ReLU(inplace=True), nn.Linear(40, 10)).double()
    model[2].weight.data *= 5
    x = torch.randn(4000, 8).double()
    layer = gather_statistics(model, x.split(1000), logits=True)["0.weight"]
    with torch.no_grad():
        before, change = model(x).log_softmax(1), 1e-3 * torch.randn(40, 8).double()
        model[0].weight += change
        kl = (before.exp() * (before - model(x).log_softmax(1))).sum(1).mean()
    predicted = np.einsum("o,oi,ij,oj->", layer.sensitivity[0], change, layer.hessian[0], change) / 2
    assert predicted == pytest.approx(float(kl), rel=0.25)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.places = nn.Embedding(20, 8), nn.Embedding(9, 8)
        self.query, self.key, self.spare, self.head = (nn.Linear(8, width) for width in (8, 8, 8, 20))
        self.head.weight = self.table.weight
        self.dropout, self.aside = nn.Dropout(), nn.Linear(8, 8)

    def forward(self, ids):
        x = self.dropout(self.table(ids) + self.places(torch.arange(ids.shape[1]).expand_as(ids)))
        return {"aside": self.aside(x), "logits": self.head(self.query(x) + self.key(x)) / 8}


def test_ties_and_shared_inputs_are_kept_once_and_unreached_layers_are_listed(tmp_path):
    model, batches = Tied(), [{"ids": torch.randint(20, (30, 6))} for _ in range(3)]
    report = calibrate(model, iter(batches), tmp_path / "a.stats")
    assert {layer.name: layer.vectors for layer in report.layers} == dict.fromkeys(
        ["table.weight", "places.weight", "query.weight", "key.weight"], 540
    )
    assert report.unreached == ["spare.weight", "aside.weight"]
    layers = gather_statistics(model, batches)
    assert layers["query.weight"].hessian is layers["key.weight"].hessian
    np.testing.assert_allclose(layers["places.weight"].sensitivity[0], [1 / 6] * 6 + [0] * 3)


def test_the_module_is_left_as_it_was_even_if_frozen_or_under_no_grad(tmp_path):
    model = Tied().requires_grad_(False)
    model.query.eval()
    with torch.no_grad():
        report = calibrate(model, [(torch.randint(20, (30, 6)),)], tmp_path / "a.stats")
    assert all(layer.has_sensitivity for layer in report.layers)
    assert (model.training, model.query.training) == (True, False)
    assert not any(weight.requires_grad or weight.grad is not None for weight in model.parameters())


def test_statistics_serve_a_file_whose_names_lack_the_modules_prefix(tmp_path):
    inner = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 3)).bfloat16()
    save_file(inner.state_dict(), tmp_path / "m.safetensors")
    calibrate(nn.Sequential(inner).float(), [torch.randn(9, 4)], tmp_path / "a.stats")
    statistics = open_statistics(tmp_path / "a.stats", open_source(tmp_path / "m.safetensors").model())
    assert list(statistics) == ["0.weight", "1.weight"]


def test_too_little_data_and_dead_inputs_are_warned_of(tmp_path):
    x = torch.randn(2, 6) * torch.tensor([1, 1, 1, 1, 0, 0])
    notes = " ".join(calibrate(nn.Linear(6, 3), [x], tmp_path / "a.stats").notes)
    assert "'weight' saw 2 vectors of 6 inputs" in notes
    assert "2 in all were always zero" in notes


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "no batches"),
        ([torch.ones(2, 6), torch.ones(2, 5)], "Linear failed on batch 2"),
        ([torch.full((2, 6), torch.nan)], "finite values"),
    ],
)
def test_unfit_batches_are_refused_and_nothing_is_written(tmp_path, batches, message):
    with pytest.raises(InputError, match=message):
        calibrate(nn.Linear(6, 3), batches, tmp_path / "a.stats")
    assert not list(tmp_path.iterdir())
