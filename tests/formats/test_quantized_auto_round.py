"""Releases that AutoRound wrote. The reference is its own layers, or else the weights that it packed."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

import weightsmith as ws
from tests.formats import auto_round_releases
from tests.formats.auto_round_releases import RELEASES
from tests.formats.gguf_files import edit
from tests.formats.llama_cpp import make_model
from tests.formats.lora import loaded


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("auto_round")
    for family in ("llama", "gpt2"):
        make_model(folder / family, family, layers=1, inner=128, vocab_size=512)
    quiet = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, auto_round_releases.__file__, folder], cwd=folder, env=quiet, check=True)
    return folder


def copied(written, name, folder):
    """Returns the settings of a release, once it has been copied to the folder."""
    shutil.copytree(next((written / name).rglob("config.json")).parent, folder)
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def assert_as_written(folder, reference):
    report = ws.convert(folder, folder.with_name("floats"), dequantize=True, dtype="float32")
    found, wanted = loaded(folder.with_name("floats")).state_dict(), load_file(reference)
    assert report.dequantized
    pair = ({name: each[name] for name in report.dequantized} for each in (found, wanted))
    torch.testing.assert_close(*pair, rtol=2**-10, atol=1e-6)  # AutoRound multiplies in float16
    assert not list(folder.with_name("floats").glob("quant*"))
    return report


@pytest.mark.parametrize("name", [name for name in RELEASES if name != "mxint4"])
def test_a_release_has_the_weights_that_auto_round_gives_it(written, tmp_path, name):
    assert copied(written, name, tmp_path / "small").get("packing_format") == RELEASES[name][3]
    report = assert_as_written(tmp_path / "small", written / f"{name}.safetensors")
    assert ("activations" in " ".join(report.notes)) == ("fp" in name)


@pytest.mark.parametrize(
    ("name", "backend"), [("symmetric", "auto_round:gptq:exllamav2"), ("mixed", "auto_round:exllamav2")]
)
def test_the_first_versions_name_the_layout_as_their_backend(written, tmp_path, name, backend):
    settings = copied(written, name, tmp_path / "small")
    del settings["packing_format"]
    settings |= {"quant_method": "intel/auto-round", "backend": backend}
    edit(tmp_path / "small/config.json", quantization_config=settings)
    assert_as_written(tmp_path / "small", written / f"{name}.safetensors")


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("mxint4", {}, "data_type mx_int"),
        ("mxfp4", {"extra_config": {"up_proj": {"data_type": "mx_int"}}}, "data_type mx_int"),
        ("mxfp4", {"packing_format": "auto_round:llm_compressor_nvfp4_e5m3"}, "e5m3"),
        ("symmetric", {"packing_format": "auto_round:mlx"}, "mlx"),
        ("symmetric", {"rotation_config": {"block_size": 32}}, "rotation_config"),
        ("gptq", {"spinquant_config": {"r1": True}}, "spinquant_config"),
    ],
)
def test_what_changes_the_meaning_of_the_codes_is_refused_by_name(written, tmp_path, name, changes, named):
    settings = copied(written, name, tmp_path / "small")
    edit(tmp_path / "small/config.json", quantization_config=settings | changes)
    with pytest.raises(ws.WeightsmithError, match=named):
        ws.convert(tmp_path / "small", tmp_path / "floats", dequantize=True)


def test_an_unknown_part_of_a_layer_is_refused(written, tmp_path):
    copied(written, "symmetric", tmp_path / "small")
    extra = {"model.layers.0.mlp.up_proj.w_bf16_to_fp8_scale": torch.ones(1)}
    save_file(load_file(path := tmp_path / "small/model.safetensors") | extra, path)
    with pytest.raises(ws.WeightsmithError, match="w_bf16_to_fp8_scale"):
        ws.convert(tmp_path / "small", tmp_path / "floats", dequantize=True)
