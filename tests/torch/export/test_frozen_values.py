"""A graph that was written is right for inputs that the check did not try."""

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from torch import nn

import weightsmith as ws
from tests.torch.export.test_entry import assert_matches
from weightsmith.torch import export_onnx


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.gain = nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        return self.function(x, self.gain)


def rescaled(x, gain):
    if x.max() > 20:
        x = x / 255
    return x * gain


def guarded(x, gain):
    assert (x >= 0).all(), "negative"
    if x.isnan().any().item():
        raise ValueError("NaN")
    return x * gain


@pytest.mark.parametrize(
    "function",
    [
        rescaled,
        lambda x, gain: x * gain / max(1.0, x.max().item()),
        lambda x, gain: x * gain if torch.equal(x, x.abs()) else -x,
        lambda x, gain: -x if 7 in x else x * gain,
        lambda x, gain: sum((x for _ in range(x.max().long())), x * gain),
    ],
)
def test_code_that_reads_an_inputs_values_is_refused_by_its_line(tmp_path, function):
    line = function.__code__.co_firstlineno + (function is rescaled)
    with pytest.raises(ws.CheckError, match=rf"test_frozen_values\.py:{line}\b"):
        export_onnx(Applying(function), torch.rand(2, 4), tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


def test_the_examples_branch_is_kept_for_one_who_insists(tmp_path):
    export_onnx(Applying(rescaled), torch.rand(2, 4), tmp_path / "m.onnx", allow_frozen_values=True)
    x = torch.full((2, 4), 100.0)
    assert_matches(tmp_path / "m.onnx", x * 2, x=x)


@pytest.mark.parametrize(
    "function",
    [guarded, lambda x, gain: x * gain.item(), lambda x, gain: x * gain if x.shape[1] == 4 else -x],
)
def test_assertions_weights_and_fixed_sizes_freeze_nothing(tmp_path, function):
    report = export_onnx(Applying(function), torch.rand(2, 4), tmp_path / "m.onnx", dynamic=False)
    x = torch.full((2, 4), 100.0)
    assert_matches(tmp_path / "m.onnx", x * 2, x=x)
    assert not report.notes


def test_a_branch_on_a_free_size_is_named_by_its_line(tmp_path):
    def cropped(x, gain):
        return gain * (x[:, :512] if x.shape[1] > 512 else x)

    (note,) = export_onnx(Applying(cropped), torch.rand(2, 4), tmp_path / "m.onnx").notes
    assert f"test_frozen_values.py:{cropped.__code__.co_firstlineno + 1}" in note


def test_the_branches_of_torchs_own_layers_are_left_to_the_check(tmp_path):
    attention = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    notes = export_onnx(attention, torch.rand(2, 4, 8), tmp_path / "m.onnx").notes
    assert not any("Python value" in note for note in notes)


@pytest.mark.parametrize("cache", [False, True])
def test_positions_are_rescaled_past_the_trained_length_as_in_torch(tmp_path, cache):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=64,
        initializer_range=0.5,
        rope_parameters={"rope_theta": 100.0, "factor": 4.0, "rope_type": "dynamic"},
    )
    model = transformers.LlamaForCausalLM(config).eval()
    model.save_pretrained(tmp_path / "model")
    ws.export(tmp_path / "model", tmp_path / ("out" if cache else "model.onnx"), cache=cache)
    session = onnxruntime.InferenceSession(tmp_path / ("out/model.onnx" if cache else "model.onnx"))
    for length in (20, 150):
        ids = torch.randint(32, (1, length))
        feed = {"input_ids": ids.numpy(), "attention_mask": np.ones((1, length), np.int64)}
        if cache:
            feed["position_ids"] = np.arange(length)[None]
            feed |= {f"past_key_values.0.{kind}": np.zeros((1, 2, 0, 8), "f") for kind in ("key", "value")}
        np.testing.assert_allclose(session.run(["logits"], feed)[0], model(ids).logits.detach(), atol=2e-3)
