"""Folders that timm saved. timm needs torchvision, so the reference is a ResNet written out by its names."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from torch import nn

import weightsmith as ws
from weightsmith.core.errors import InputError
from weightsmith.onnx.runtime.samples import Samples
from weightsmith.onnx.runtime.sessions import Session
from weightsmith.sources.inputs import Inputs
from weightsmith.sources.source import open_source

MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.1]
DATA = {"input_size": [3, 32, 32], "interpolation": "bicubic", "crop_pct": 0.88, "mean": MEAN, "std": STD}


class Block(nn.Module):
    def __init__(self, before, width):
        super().__init__()
        stride = width // before
        self.conv1, self.bn1 = nn.Conv2d(before, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)
        shortcut = nn.Conv2d(before, width, 1, stride, bias=False), nn.BatchNorm2d(width)
        self.downsample = nn.Sequential(*shortcut if stride > 1 else ())

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


def resnet18():
    torch.manual_seed(0)
    layers = {"conv1": nn.Conv2d(3, 64, 7, 2, 3, bias=False), "bn1": nn.BatchNorm2d(64)}
    layers |= {"act1": nn.ReLU(), "maxpool": nn.MaxPool2d(3, 2, 1)}
    for stage, width in enumerate((64, 128, 256, 512), 1):
        layers[f"layer{stage}"] = nn.Sequential(Block(max(64, width // 2), width), Block(width, width))
    layers |= {"pool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten(), "fc": nn.Linear(512, 3)}
    model = nn.Sequential()
    for name, layer in layers.items():
        model.add_module(name, layer)
    model(torch.randn(4, 3, 32, 32))  # so that no two batch norms are alike
    return model.eval()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("timm"), resnet18()
    save_file(model.state_dict(), folder / "model.safetensors")

    def with_config(**changes):
        config = {"architecture": "resnet18", "num_classes": 3, "label_names": ["a", "b", "c"]}
        (folder / "config.json").write_text(json.dumps(config | {"pretrained_cfg": DATA} | changes))
        return folder

    return model, with_config


def test_a_classifier_gives_its_logits_on_images_that_are_prepared_as_timm_does(saved, tmp_path):
    model, with_config = saved
    report = ws.export(with_config(), tmp_path / "out", shape="pixel_values=1x3x32x32")
    assert [(port.name, port.shape) for port in report.outputs] == [("logits", [1, 3])]
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert (config["model_type"], config["id2label"]["2"]) == ("resnet", "c")

    (photos := tmp_path / "photos").mkdir()
    picture = Image.fromarray(np.random.default_rng(0).integers(256, size=(50, 100, 3), dtype=np.uint8))
    picture.save(photos / "one.png")
    cropped = np.asarray(picture.resize((72, 36), Image.Resampling.BICUBIC))[2:34, 20:52]  # 36 is 32 / 0.88
    pixels = ((cropped / 255 - MEAN) / STD).transpose(2, 0, 1)[None].astype(np.float32)
    (batch,) = Samples(Inputs(photos), Session(open_source(tmp_path / "out").model(), threads=1)).batches()
    np.testing.assert_allclose(batch.feeds["pixel_values"], pixels, atol=1e-5)
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path / "out", backend="pil")
    np.testing.assert_allclose(processor(picture, return_tensors="np").pixel_values, pixels, atol=1e-5)
    (logits,) = onnxruntime.InferenceSession(tmp_path / "out/model.onnx").run(None, batch.feeds)
    np.testing.assert_allclose(logits, model(torch.from_numpy(pixels)).detach(), atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "named"),
    [({"num_classes": 0}, "no place for"), ({"pretrained_cfg": DATA | {"crop_mode": "border"}}, "border")],
)
def test_a_head_or_a_crop_that_would_be_lost_is_refused(saved, tmp_path, changes, named):
    with pytest.raises(InputError, match=named):
        ws.export(saved[1](**changes), tmp_path / "out")
