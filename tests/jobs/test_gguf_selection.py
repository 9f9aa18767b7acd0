import gguf

import weightsmith as ws
from tests.formats.llama_cpp import make_model


def test_a_pattern_matches_the_sources_names_and_llama_cpps_at_once(tmp_path):
    make_model(tmp_path / "model", "mixtral", layers=1)
    ws.quantize(
        tmp_path / "model", tmp_path / "a.gguf", precision="q8_0", no_calibration=True, exclude="*gate*"
    )
    types = {each.name: each.tensor_type.name for each in gguf.GGUFReader(tmp_path / "a.gguf").tensors}
    assert (types["blk.0.ffn_gate_exps.weight"], types["blk.0.ffn_up_exps.weight"]) == ("F32", "Q8_0")
