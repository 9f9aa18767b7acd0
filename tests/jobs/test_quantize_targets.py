import inspect
import shlex
import subprocess
import sys
from dataclasses import fields

import numpy as np
import onnx
import pytest

import weightsmith as ws
from tests.onnx.precision.models import correlated, perceptron
from weightsmith.jobs.quantize.job import TARGETS, quantize
from weightsmith.jobs.quantize.target import Options


def test_options_are_the_arguments_and_targets_list_only_those():
    names = [each.name for each in fields(Options)]
    assert names == list(inspect.signature(quantize).parameters)
    assert {name for target in TARGETS for name in target.options} < set(names)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"scale": 256, "precision": "int8"}, "--precision is for .*, GGUF and ONNX. This asks for fixed"),
        ({"scale": 256, "bits": 0}, "--bits is for compressed-tensors, MLX and GGUF."),
        ({"precision": "q4_0", "symmetric": True}, "--symmetric is for ONNX. This asks for GGUF"),
        ({"precision": "int8", "also": ["bias"]}, "--also is for fixed point. This asks for ONNX"),
        ({"precision": "int4", "no_calibration": True}, "This asks for ONNX.*--format mlx is for Macs"),
        ({"format": "mlx", "refit": True}, "--refit is for GGUF. This asks for MLX"),
        ({"format": "awq"}, "--format is one of compressed-tensors, mlx, gguf, onnx, not 'awq'"),
        ({"format": "mlx", "precision": "int7"}, "For MLX, --precision is one of int2,"),
        ({"precision": "fp8", "group_size": 64}, "The groups of fp8 are fixed"),
        ({"format": "mlx", "group_size": 48}, "--group-size is one of 32, 64, 128"),
        ({"integers": True}, "Say how to round"),
    ],
)
def test_an_option_of_another_target_is_refused_before_the_source_is_opened(options, said):
    with pytest.raises(ws.UsageError, match=said):
        ws.quantize("absent.onnx", **options)


def test_the_table_imports_no_engine():
    script = "import sys, weightsmith.jobs.quantize; print({'gguf', 'onnx', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


@pytest.mark.parametrize(
    "command", ["quantize --scale 64", "quantize --precision int8", "prune --sparsity 0.1", "pack --bits 6"]
)
def test_an_unmeasured_result_gives_the_command_that_measures_it(cli, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    onnx.save(perceptron(), "my model.onnx")
    np.savez("X.npz", x=correlated(8, 64))
    (line,) = [
        line for line in cli(*command.split(), "my model.onnx").stdout.splitlines() if "output error" in line
    ]
    assert "not measured" in line
    assert cli(*shlex.split(line.partition("weightsmith ")[2]), "--json").json["run"]["outputs"][0]["kl"] > 0
