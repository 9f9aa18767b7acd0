"""The real models that quality.py shrinks: their data, their slow intermediate files, and their scores.

Every score is against the original in transformers, so a fault in `export` shows too.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import onnxruntime
import quality_data as data
import torch
import transformers
from huggingface_hub import snapshot_download
from scoring import divergence

import weightsmith as ws

Feeds = dict[str, np.ndarray]


@dataclass
class Model(ABC):
    repository: str
    revision: str
    work: Path

    auto_class: ClassVar[Any]

    @abstractmethod
    def calibration_feeds(self) -> Feeds:
        """All samples, along the first axis."""

    @abstractmethod
    def test_feeds(self) -> dict[str, list[Feeds]]:
        """Batches for each kind of data that gets a score of its own."""

    @cached_property
    def folder(self) -> Path:
        files = ["*.json", "*.txt", "model.safetensors"]
        return Path(snapshot_download(self.repository, revision=self.revision, allow_patterns=files))

    def kept(self, name: str, make: Callable[[Path], object]) -> Path:
        """A file in the work folder, which is made unless an earlier run left it."""
        self.work.mkdir(parents=True, exist_ok=True)
        if not (path := self.work / name).exists():
            make(path)
        return path

    def samples(self) -> Path:
        np.savez(path := self.work / "samples.npz", **self.calibration_feeds())
        return path

    def onnx(self) -> Path:
        return self.kept("model.onnx", lambda path: ws.export(self.folder, path))

    def score(self, changed: Path) -> dict[str, float]:
        """The KL on each kind of data, of an ONNX file or a transformers folder."""
        predict = _onnx_predictor(changed) if changed.suffix == ".onnx" else self._torch_predictor(changed)
        return {
            kind: float(np.mean([divergence(wanted, predict(feeds))[0] for feeds, wanted in batches]))
            for kind, batches in self._expected.items()
        }

    @cached_property
    def _expected(self) -> dict[str, list[tuple[Feeds, np.ndarray]]]:
        predict = self._torch_predictor(self.folder)
        return {kind: [(one, predict(one)) for one in batches] for kind, batches in self.test_feeds().items()}

    def _torch_predictor(self, folder: Path) -> Callable[[Feeds], np.ndarray]:
        module = self.auto_class.from_pretrained(folder, dtype=torch.float32).eval()

        @torch.no_grad()
        def predict(feeds: Feeds) -> np.ndarray:
            return module(**{name: torch.from_numpy(array) for name, array in feeds.items()}).logits.numpy()

        return predict


@dataclass
class LanguageModel(Model):
    calibration_tokens: int
    test_tokens: int

    auto_class = transformers.AutoModelForCausalLM

    def statistics(self) -> Path:
        def calibrate(path: Path) -> None:
            text = self.work / "calibration.txt"
            text.write_text(self._calibration_text(), encoding="utf-8")
            ws.calibrate(self.folder, path, text=text, tokens=self.calibration_tokens, blend=False)

        return self.kept("model.stats", calibrate)

    def calibration_feeds(self) -> Feeds:
        ids = self._windows(self._calibration_text(), self.calibration_tokens, length=128)
        return _token_feeds(ids)

    def test_feeds(self) -> dict[str, list[Feeds]]:
        return {
            kind: [_token_feeds(ids[None]) for ids in self._windows(text, self.test_tokens, length=256)]
            for kind, text in {"prose": data.prose("test"), "code": data.code("test")}.items()
        }

    def _calibration_text(self) -> str:
        return f"{data.prose('calibration')}\n{data.code('calibration')}"

    def _windows(self, text: str, tokens: int, length: int) -> np.ndarray:
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.folder)
        return data.windows(tokenizer, text, tokens // length, length)


@dataclass
class Classifier(Model):
    calibration_crops: int
    test_crops: int

    auto_class = transformers.AutoModelForImageClassification

    def statistics(self) -> Path:
        return self.kept("model.stats", lambda path: ws.calibrate(self.onnx(), path, inputs=self.samples()))

    def calibration_feeds(self) -> Feeds:
        return {"pixel_values": data.crops("calibration", self.calibration_crops)}

    def test_feeds(self) -> dict[str, list[Feeds]]:
        return {"photos": [{"pixel_values": crop[None]} for crop in data.crops("test", self.test_crops)]}


def _token_feeds(ids: np.ndarray) -> Feeds:
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def _onnx_predictor(path: Path) -> Callable[[Feeds], np.ndarray]:
    options = onnxruntime.SessionOptions()
    # Idle threads would spin, and take the cores from NumPy between two runs.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(path, options)
    return lambda feeds: session.run(["logits"], feeds)[0]
