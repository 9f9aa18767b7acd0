"""Freezing TorchScript modules, which take no hooks."""

import pytest
import torch
from torch import nn

import weightsmith as ws
from weightsmith.torch import freeze

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


class Averaging(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.register_buffer("average", torch.zeros(3))

    def forward(self, x):
        self.average.lerp_(x.mean(0), 0.5)
        return x @ self.weight


def test_a_scripted_batch_norm_keeps_its_statistics():
    model = torch.jit.script(nn.Sequential(nn.BatchNorm1d(3)))
    freeze(model, "**")
    model.train()(torch.rand(4, 3))
    assert not model.state_dict()["0.running_mean"].any()


def test_other_buffers_are_held_by_a_caller_or_else_refused():
    model = torch.jit.script(Averaging())
    with pytest.raises(ws.UsageError, match=r"'average'.*nn\.Sequential"):
        freeze(model, "**")
    assert model.weight.requires_grad
    freeze(caller := nn.Sequential(model), "**")
    caller.train()(torch.rand(4, 3))
    assert not model.average.any()
