"""Statistics know the data that they were made from, so that nothing is evaluated on it."""

import json
from contextlib import nullcontext

import numpy as np
import onnx
import pytest
import torch

import weightsmith as ws
from tests.formats.test_statistics import FROZEN
from tests.onnx.building import Builder
from tests.torch.tiny_language_model import save_language_model, save_text
from weightsmith.formats.statistics import fingerprint_in
from weightsmith.sources.inputs import Inputs
from weightsmith.sources.source import open_source
from weightsmith.steps.held_out import require_held_out
from weightsmith.text.corpus import Corpus
from weightsmith.torch import calibrate

X = np.random.default_rng(0).standard_normal((3000, 8), np.float32)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home, b = tmp_path_factory.mktemp("held_out"), Builder({"x": ["n", 8]})
    onnx.save(b.model(b.node("MatMul", "x", b.weight(8, 8))), home / "graph.onnx")
    np.savez(home / "seen.npz", x=X[:2000])
    ws.calibrate(home / "graph.onnx", inputs=home / "seen.npz")
    for seed, name in enumerate(["seen.txt", "unseen.txt"]):
        save_text(home / name, 5000, seed)
    ws.calibrate(save_language_model(home / "model"), text=home / "seen.txt", tokens=256)
    return home


def refusal(is_refused):
    return pytest.raises(ws.WeightsmithError, match="was calibrated on") if is_refused else nullcontext()


TEXTS = {
    "a copy": lambda seen, unseen: seen.encode(),
    "other line ends": lambda seen, unseen: seen.replace(" w1 ", "\r\nw1 ").encode(),
    "UTF-16": lambda seen, unseen: seen.encode("utf-16"),
    "JSON lines": lambda seen, unseen: json.dumps({"text": seen}).encode(),
    "a chat": lambda seen, unseen: json.dumps({"messages": [{"role": "user", "content": seen}]}).encode(),
    "a part": lambda seen, unseen: seen[7000:9000].encode(),
    "half and half": lambda seen, unseen: (unseen + seen).encode(),
    "new": lambda seen, unseen: unseen.encode(),
    "new, with the same heading": lambda seen, unseen: (seen[:500] + unseen).encode(),
}


@pytest.mark.parametrize("kind", TEXTS)
def test_calibration_text_is_known_by_its_content(home, tmp_path, kind):
    seen, unseen = ((home / name).read_text() for name in ("seen.txt", "unseen.txt"))
    (tmp_path / "text").write_bytes(TEXTS[kind](seen, unseen))
    with refusal(not kind.startswith("new")):
        require_held_out(
            Corpus(tmp_path / "text"), home / "model.stats", open_source(home / "model").model(), 1
        )


@pytest.mark.parametrize(
    ("x", "is_refused"),
    [
        (X[:2000], True),
        (np.float64(X[1999::-1]), True),
        (X[50:90], True),
        (X[1500:], True),
        (X[2000:], False),
    ],
)
def test_calibration_inputs_are_known_by_their_values(home, tmp_path, x, is_refused):
    np.savez_compressed(tmp_path / "x.npz", x=x, labels=np.arange(len(x)))
    calibrate(torch.nn.Linear(8, 8), torch.tensor(X[:2000]).split(500), tmp_path / "live.stats")
    for statistics in (home / "graph.stats", tmp_path / "live.stats"):
        with refusal(is_refused):
            require_held_out(
                Inputs(tmp_path / "x.npz"), statistics, open_source(home / "graph.onnx").model(), 1
            )


@pytest.mark.parametrize("version", [1, 2])
def test_released_statistics_have_no_fingerprint(version):
    assert fingerprint_in(FROZEN.with_stem(f"version-{version}")) is None


def test_statistics_do_not_name_their_data(home):
    assert b"seen" not in (home / "model.stats").read_bytes() + (home / "graph.stats").read_bytes()


@pytest.mark.parametrize(("x", "cause"), [(0 * X[:9], "only zeros"), (X[[0] * 9], "all alike")])
def test_nothing_is_calibrated_or_packed_by_samples_that_say_nothing(home, tmp_path, x, cause):
    np.savez(tmp_path / "x.npz", x=x)
    for job, options in ((ws.calibrate, {}), (ws.pack, {"budget": "error=0.1"})):
        with pytest.raises(ws.WeightsmithError, match=cause):
            job(home / "graph.onnx", tmp_path / "out", inputs=tmp_path / "x.npz", **options)


@pytest.mark.parametrize(
    ("verb", "options"),
    [
        ("pack", {"budget": "error=0.5"}),
        ("prune", {"budget": "error=0.9"}),
        ("quantize", {"precision": "int8", "budget": "error=0.5"}),
    ],
)
def test_no_verb_evaluates_on_the_inputs_of_its_statistics(home, tmp_path, verb, options):
    np.savez(tmp_path / "seen.npz", x=X[:40])
    np.savez(tmp_path / "new.npz", x=X[-40:])
    output = tmp_path / ("out.wsz" if verb == "pack" else "out.onnx")
    options = {"dst": output, "calibration": home / "graph.stats", **options}
    with pytest.raises(ws.WeightsmithError, match="was calibrated on"):
        getattr(ws, verb)(home / "graph.onnx", inputs=tmp_path / "seen.npz", **options)
    assert not output.exists()
    getattr(ws, verb)(home / "graph.onnx", inputs=tmp_path / "new.npz", **options)
    assert output.exists()


def test_no_archive_meets_a_budget_on_the_text_of_its_statistics(cli, home, tmp_path):
    options = "--budget", "kl=0.02", "--calibration", home / "model.stats", "--text", home / "seen.txt"
    outcome = cli("pack", home / "model", "-o", tmp_path / "out.wsz", *options)
    assert (outcome.status, "was calibrated on" in outcome.stderr) == (1, True)
    assert not (tmp_path / "out.wsz").exists()
