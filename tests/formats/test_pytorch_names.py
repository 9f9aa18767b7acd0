import argparse
import collections
import dataclasses
import enum
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import weightsmith as ws
from tests.formats import torchscript
from tests.formats.torch_files import TENSOR, assert_reads_as, model_of, rezip, save, with_pickle
from weightsmith.core.tensor import Role

pytestmark = pytest.mark.filterwarnings("ignore")

Pair = collections.namedtuple("Pair", "left right")
Stage = enum.Enum("Stage", {"TRAIN": "train"})


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


class Config(dict):
    """Keeps each entry as an attribute too, as EasyDict does."""

    def __init__(self, **entries):
        super().__init__(entries)
        vars(self).update(entries)


class Tagged(torch.Tensor):
    pass


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
        self.again = self.body
        self.rnn = nn.LSTM(3, 3)
        self.register_buffer("mean", torch.rand(3))
        self.gain = nn.Parameter(torch.rand(3))

    def forward(self, x):
        return self.rnn(self.body(x - self.mean))[0] * self.gain


def distinct(count):
    return [torch.full((2,), float(index)) for index in range(count)]


@pytest.mark.parametrize("protocol", [1, 2, 5])
def test_keys_join_with_dots_and_items_take_their_index(tmp_path, protocol):
    t = distinct(12)
    value = {
        "a": {"b": [t[0], (1, t[1])]},
        7: Pair(t[2], t[3]),
        (1, "x"): collections.deque([t[4]]),
        "args": argparse.Namespace(path=Path("x"), mean=t[5]),
        "default": collections.defaultdict(list, k=[t[6]]),
        "config": Config(w=t[7]),
        Stage.TRAIN: {np.int64(5): t[8], b"raw": t[9]},
        "set": {t[10]},
        "objects": np.array([None, {"w": t[11]}], object),
    }
    names = "a.b.0 a.b.1.1 7.0 7.1 1_x.0 args.mean default.k.0 config.w train.5 train.raw set.0 objects.1.w"
    path = save(value, tmp_path / "a.pt", pickle_protocol=protocol)
    assert_reads_as(path, dict(zip(names.split(), t, strict=True)))


def test_subclasses_slots_and_bare_storages_give_their_tensors(tmp_path):
    t = distinct(5)
    parameter = nn.Parameter(t[1])
    parameter.mask = t[2]
    value = {"t": t[0].as_subclass(Tagged), "p": parameter, "s": Slotted(t[3]), "storage": t[4].storage()}
    expected = dict(zip(["t", "p", "p.mask", "s.value", "storage"], t, strict=True))
    assert_reads_as(save(value, tmp_path / "a.pt"), expected)


def test_a_lone_tensor_is_called_tensor(tmp_path):
    assert list(ws.open(save(torch.ones(2), tmp_path / "a.pt"))) == ["tensor"]


def test_names_that_collide_lose_no_tensor(tmp_path):
    t = distinct(5)
    path = save({"a.b": t[0], "a": {"b": t[1]}, "a.b#2": t[2], 0: t[3], "0": t[4]}, tmp_path / "a.pt")
    assert_reads_as(path, dict(zip(["a.b", "a.b#3", "a.b#2", "0", "0#2"], t, strict=True)))
    assert "a.b#3" in model_of(path).notes[0]


@pytest.mark.parametrize("layout", ["zip", "legacy"])
def test_a_pickled_module_gives_its_state_dict(tmp_path, layout):
    net = Net()
    prune.l1_unstructured(net.body[0], "weight", 0.5)
    net.register_buffer("cache", torch.ones(2), persistent=False)
    net.body[1].owner = [net]
    path = save(net, tmp_path / "a.pt", layout)
    assert_reads_as(path, net.state_dict())
    assert ws.open(path).aliases["again.1.bias"] == "body.1.bias"
    assert "cache" in model_of(path).notes[0]


def test_a_parametrised_state_dict_and_a_wrapped_module_keep_torchs_names(tmp_path):
    value = {"a": parametrizations.weight_norm(nn.Linear(2, 2)).state_dict(), "b": nn.DataParallel(Net())}
    expected = {f"a.{name}": tensor for name, tensor in value["a"].items()}
    assert_reads_as(save(value, tmp_path / "a.pt"), expected | value["b"].state_dict(prefix="b."))


def test_tensors_in_a_modules_other_objects_still_come_out(tmp_path):
    net = nn.Linear(2, 2)
    net.ema = argparse.Namespace(shadow=distinct(1), source=list(net.parameters()))
    assert list(ws.open(save(net, tmp_path / "a.pt"))) == ["weight", "bias", "ema.shadow.0"]


@pytest.mark.parametrize("make", [torchscript.script, lambda net: torchscript.trace(net, torch.rand(2, 3))])
def test_torchscript_gives_its_state_dict(tmp_path, make):
    make(Net().eval()).save(tmp_path / "a.pt")
    assert_reads_as(tmp_path / "a.pt", torchscript.load(tmp_path / "a.pt").state_dict())


def test_a_quantised_modules_packed_weights_are_named_as_in_its_state_dict(tmp_path):
    net = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4)))
    name = "0._packed_params._packed_params"
    weight, bias = net.state_dict()[name]
    assert_reads_as(save(net, tmp_path / "a.pt"), {f"{name}.0": weight, f"{name}.1": bias})


@pytest.mark.parametrize("order", "CF")
def test_a_masked_array_gives_its_data_and_its_mask(tmp_path, order):
    array = np.ma.masked_greater(np.arange(6.0).reshape((2, 3), order=order), 2)
    assert_reads_as(save({"m": array}, tmp_path / "a.pt"), {"m": array.data, "m.mask": array.mask})


def test_a_graph_module_gives_its_state_dict(tmp_path):
    net = torch.fx.symbolic_trace(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))
    assert_reads_as(save(net, tmp_path / "a.pt"), net.state_dict())


@pytest.mark.parametrize("form", [b"(%s\x88tR", b")\x81(%sNN\x88\x89tb"], ids=["arguments", "state"])
def test_parameters_as_old_versions_pickled_them_keep_their_names(tmp_path, form):
    data = b"}Vw\nctorch.nn.parameter\nParameter\n" + form % TENSOR + b"s."
    assert_reads_as(with_pickle(tmp_path / "a.pt", data), {"w": torch.tensor([1.0, 2.0])})


def test_frozen_torchscript_gives_its_constants(tmp_path):
    net = nn.Linear(3, 2).eval()
    torchscript.freeze(torchscript.script(net)).save(tmp_path / "a.pt")
    assert_reads_as(tmp_path / "a.pt", {"CONSTANTS.c0": net.weight, "CONSTANTS.c1": net.bias})


@pytest.mark.parametrize("live", [False, True])
def test_optimiser_state_is_known_by_its_structure(tmp_path, live):
    net = nn.Linear(2, 2)
    optimizer = torch.optim.Adagrad(net.parameters())
    value = {"x": optimizer if live else optimizer.state_dict(), "state": net.state_dict()}
    roles = {name: tensor.usage.role for name, tensor in ws.open(save(value, tmp_path / "a.pt")).items()}
    moments = [f"x.state.{index}.{key}" for index in (0, 1) for key in ("step", "sum")]
    assert roles == dict.fromkeys(moments, Role.OPTIMIZER) | {"state.weight": None, "state.bias": None}


def test_nothing_that_a_pickle_names_is_imported_or_called(tmp_path, monkeypatch):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "called"), "w"), {"inside": torch.ones(1)}

    assert list(ws.load(save({"trap": Trap()}, tmp_path / "a.pt"))) == ["trap.inside"]
    assert not (tmp_path / "called").exists()

    (tmp_path / "never_imported.py").write_text("class Thing: pass")
    monkeypatch.syspath_prepend(tmp_path)
    assert ws.load(with_pickle(tmp_path / "b.pt", b"cnever_imported\nThing\n)R.")) == {}
    assert "never_imported" not in sys.modules


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_plain_values_of_every_protocol_are_passed_over(tmp_path, protocol):
    cycle = ([],)
    cycle[0].append(cycle)
    plain = [None, True, -1, 300, 1 << 80, 0.5, "é\n", b"\xff", bytearray(2), frozenset([1]), cycle, 1j]
    data = pickle.dumps({"plain": plain, "long": "x" * 99_999, "w": np.arange(3.0)}, protocol)
    assert_reads_as(with_pickle(tmp_path / "a.pt", data), {"w": np.arange(3.0)})


@pytest.mark.parametrize("root", ["", "deep/er/", "模型/", "back\\"])
def test_the_root_folder_can_have_any_name(tmp_path, root):
    path = save({"w": torch.ones(2)}, tmp_path / "a.pt")
    rezip(path, lambda name, data: (root + name.partition("/")[2], data))
    assert_reads_as(path, {"w": torch.ones(2)})
