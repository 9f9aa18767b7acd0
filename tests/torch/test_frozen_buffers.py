import copy
import pickle

import pytest
import torch
from torch import nn
from torch.ao import quantization

from weightsmith.torch import freeze

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Please use quant_min")


class Codebook(nn.Module):
    """It writes to its buffers in each way, and passes a gradient only in training mode."""

    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.randn(8, 4))
        self.register_buffer("usage", torch.zeros(8))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        scores = x @ self.codes.T.clone()
        nearest = self.codes[scores.argmax(1)]
        self.calls += 1
        self.usage = self.usage + scores.detach().softmax(1).sum(0)
        self.codes.data.mul_(0.9)
        return x + (nearest - x).detach() if self.training else nearest


def with_codebook():
    return nn.Sequential(nn.Linear(4, 4), Codebook(), nn.Linear(4, 2))


def moved(model, run=None):
    before = copy.deepcopy(model.state_dict())
    for _ in range(2):
        (run or model)(torch.randn(8, 4, requires_grad=True)).square().mean().backward()
    return {name for name, value in model.state_dict().items() if not torch.equal(value, before[name])}


@pytest.mark.parametrize("is_fresh", [True, False])
@pytest.mark.parametrize("version", [0, 1], ids=["plain", "fused"])
def test_frozen_observers_run_and_hold_still(version, is_fresh):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
    model.qconfig = quantization.get_default_qat_qconfig("x86", version)
    model = quantization.prepare_qat(model)
    if not is_fresh:
        moved(model)
    with freeze(model, "^0") as frozen:
        assert {name[0] for name in moved(model)} == {"1"}
        frozen.verify()
    assert {name[0] for name in moved(model)} == {"0", "1"}


def test_a_frozen_codebook_holds_still_and_passes_gradients():
    model = with_codebook()
    with freeze(model, "1"):
        assert moved(model) == moved(model, run=model[1]) == set()
        assert model[0].weight.grad.any()
        twin = pickle.loads(pickle.dumps(model))
    assert moved(model) == {"1.codes", "1.usage", "1.calls"}
    assert moved(twin) == set()


def test_a_saved_frozen_model_refers_to_the_names_that_released_files_hold():
    model = torch.nn.Sequential(with_codebook(), torch.nn.BatchNorm1d(4))
    freeze(model, "**")
    saved = pickle.dumps(model)
    for name in ("weightsmith.torch.loans", "Loan", "lend", "take_back", "weightsmith.torch.frozen", "_Hold"):
        assert name.encode() in saved


def test_a_codebook_alone_can_be_left_to_train():
    model = with_codebook()
    freeze(model, train="1.codes")
    assert moved(model) == {"1.codes"}


def test_a_call_that_fails_gives_the_buffers_back():
    model = with_codebook()
    codes = model[1].codes
    freeze(model, "1")
    with pytest.raises(RuntimeError):
        model[1](torch.ones(3))
    assert model[1].codes is codes


@pytest.mark.parametrize("goes_on", [False, True])
def test_a_call_that_is_interrupted_moves_nothing_for_good(goes_on):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = with_codebook()
    with freeze(model, "1") as frozen:
        with model[2].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
            model(torch.randn(8, 4))
        if goes_on:
            model(torch.randn(8, 4))
            frozen.verify()
    frozen.verify()


def test_a_frozen_codebook_holds_still_in_one_compiled_graph():
    model = with_codebook()
    freeze(model, "1")
    assert moved(model, run=torch.compile(model, backend="aot_eager", fullgraph=True)) == set()
