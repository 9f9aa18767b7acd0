import pytest

from weightsmith import WeightsmithError
from weightsmith.core.patterns import matches, select


@pytest.mark.parametrize(
    ("pattern", "name", "expected"),
    [
        ("layers.1", "model.layers.1.weight", True),
        ("layers.1", "model.layers.10.weight", False),
        ("fc1", "fc10.weight", False),
        ("^layers", "model.layers.1", False),
        ("^model.**.bias", "model.layers.1.bias", True),
        ("model.*.bias", "model.layers.1.bias", False),
        ("layers.[0-3].*_proj", "layers.2.q_proj.weight", True),
        ("layers.[!0-3]", "layers.2", False),
        ("onnx::Conv_(1)", "onnx::Conv_(1)", True),
    ],
)
def test_patterns_are_globs_over_whole_parts(pattern, name, expected):
    assert matches(pattern, name) == expected


def test_a_pattern_that_matches_nothing_offers_near_names():
    with pytest.raises(WeightsmithError, match="Did you mean 'classifier'"):
        select("clasifier", ["encoder.weight", "classifier.weight"])


def test_a_pattern_that_is_not_text_is_refused():
    with pytest.raises(WeightsmithError, match="is text"):
        select([0], ["0.weight"])
