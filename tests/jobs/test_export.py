import pytest

import weightsmith as ws
from weightsmith.core.errors import OutputError


@pytest.fixture
def folder(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path / "m")
    return tmp_path / "m"


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_an_export_never_replaces_the_files_that_it_reads(folder, name):
    before = (folder / name).read_bytes()
    with pytest.raises(OutputError, match="inputs are never changed"):
        ws.export(folder, folder / name, force=True)
    assert (folder / name).read_bytes() == before


def test_an_earlier_export_in_the_folder_can_be_replaced(folder):
    (folder / "model.onnx").write_bytes(b"earlier")
    report = ws.export(folder, folder / "model.onnx", force=True)
    assert (folder / "model.onnx").stat().st_size == report.output_bytes
