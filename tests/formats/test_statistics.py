import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from weightsmith.codecs.triangles import join_hessian, split_hessian
from weightsmith.core.errors import InputError
from weightsmith.formats.statistics import open_statistics, write_statistics
from weightsmith.quant.statistics import LayerStatistics, Layout
from weightsmith.sources.source import open_source
from weightsmith.storage.outputs import Output

FROZEN = Path(__file__).parent / "frozen" / "version-1.stats"
WEIGHTS = {
    "q": np.float32([[1, 2], [3, 4], [5, 6]]),
    "k": np.float32([[7, 8], [9, 0]]),
    "bias": np.float32([1]),
}
COVARIANCE, MEAN = np.float32([[[2, 1], [1, 3]]]), np.float32([[0.5, -1]])
LAYERS = {
    "q": LayerStatistics(Layout((3, 2)), COVARIANCE, MEAN, 10),
    "k": LayerStatistics(
        Layout((2, 2), transposed=True),
        COVARIANCE,
        MEAN,
        10,
        np.float32([[1, 4]]),
        np.float16([[1, 0.5], [0.5, 1]]),
    ),
}


def model_of(tmp_path, weights=WEIGHTS):
    save_file(weights, tmp_path / "model.safetensors")
    return open_source(tmp_path / "model.safetensors").model()


@pytest.mark.parametrize("version", [1, 2, None])
def test_statistics_come_back_and_shared_arrays_are_stored_once(tmp_path, version):
    model, path = (
        model_of(tmp_path),
        FROZEN.with_stem(f"version-{version}") if version else tmp_path / "a.stats",
    )
    if not version:
        write_statistics(LAYERS, model.checkpoint, Output(path))
    found = open_statistics(path, model)
    assert list(found) == list(LAYERS)
    for name, layer in LAYERS.items():
        for part, expected in vars(layer).items():
            near = (
                pytest.approx(expected, abs=0 if version == 1 else 1e-4)
                if isinstance(expected, np.ndarray)
                else expected
            )
            assert getattr(found[name], part) == near
    assert not [
        key for key in load_file(path) if key.startswith("k/") and key[2:] not in ("coupling", "sensitivity")
    ]


@given(
    st.integers(1, 3), st.sampled_from([1, 2, 7, 257, 600]), st.sampled_from([0, 1, 30]), st.integers(-12, 12)
)
def test_a_covariance_takes_a_quarter_and_keeps_its_correlations(groups, width, offset, exponent):
    rng = np.random.default_rng(width)
    x = (rng.normal(size=(groups, 40, width)) + offset) * rng.choice([0, 1, 100], width) * 10.0**exponent
    hessian, mean = np.float32(x.mT @ x / 40), np.float32(x.mean(1))
    deviations, triangle = split_hessian(hessian, mean)
    assert triangle.nbytes <= hessian.nbytes / 4
    allowed = 2e-5 * deviations[:, :, None] * deviations[:, None] + 1e-6 * np.abs(hessian)
    assert (np.abs(join_hessian(deviations, triangle, mean) - hessian) <= allowed).all()


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (WEIGHTS | {"k": WEIGHTS["k"] + 1}, "'k' differs"),
        (WEIGHTS | {"q": WEIGHTS["q"].reshape(2, 3)}, "'q' differs"),
        (WEIGHTS | {"bias": np.float32([2])}, "'bias' differs"),
        ({"q": WEIGHTS["q"]}, "'k' is not in"),
    ],
)
def test_other_weights_are_refused_by_a_tensors_name(tmp_path, weights, message):
    with pytest.raises(InputError, match=f"other weights: its tensor {message}"):
        open_statistics(FROZEN, model_of(tmp_path, weights))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda manifest, arrays: manifest.update(version=4), "version 4.*Upgrade"),
        (lambda manifest, arrays: manifest.pop("layers"), "damaged"),
        (lambda manifest, arrays: manifest["layers"]["q"].update(groups=2), "damaged"),
        (lambda manifest, arrays: manifest["layers"]["q"].update(mean="k/coupling"), "damaged"),
        (lambda manifest, arrays: arrays.pop("q/mean"), "damaged"),
        (lambda manifest, arrays: arrays["q/covariance"].fill(np.nan), "'q' are not finite"),
        (lambda manifest, arrays: arrays["k/sensitivity"].fill(-1), "'k' is negative"),
    ],
)
def test_a_damaged_or_newer_file_is_refused(tmp_path, damage, message):
    with safe_open(FROZEN, "np") as file:
        manifest, arrays = json.loads(file.metadata()["weightsmith.statistics"]), load_file(FROZEN)
    damage(manifest, arrays)
    save_file(arrays, tmp_path / "a.stats", {"weightsmith.statistics": json.dumps(manifest)})
    with pytest.raises(InputError, match=message):
        dict(open_statistics(tmp_path / "a.stats", model_of(tmp_path)))


@pytest.mark.parametrize("name", ["model.safetensors", "empty", "."])
def test_anything_else_is_not_a_statistics_file(tmp_path, name):
    (tmp_path / "empty").touch()
    with pytest.raises(InputError, match="not a statistics file"):
        open_statistics(tmp_path / name, model_of(tmp_path))
