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
        ("layers.[!0-3]", "layers.12", True),
        ("layers.[0-11]", "layers.7.weight", True),
        ("layers.[0-11]", "layers.11.weight", True),
        ("layers.[0-11]", "layers.12.weight", False),
        ("layers.[0-3]", "layers.10.weight", False),
        ("block_[0-3, 17]", "block_17", True),
        ("block_[0-11]", "block_07", True),
        ("layers.[0-9][0-9]", "layers.25", True),
        ("layers.[1-9][0-9]", "layers.105", False),
        ("layers.[!0-9]*", "layers.norm", True),
        ("layers.[!0-9]*", "layers.12", False),
        ("layers.*[!0-9]", "layers.12", False),
        ("layers.[13]", "layers.3", True),
        ("[qk]_proj", "k_proj", True),
        ("onnx::Conv_(1)", "onnx::Conv_(1)", True),
    ],
)
def test_patterns_are_globs_over_whole_parts(pattern, name, expected):
    assert matches(pattern, name) == expected


def test_a_pattern_that_matches_nothing_offers_near_names():
    with pytest.raises(WeightsmithError, match="Did you mean 'classifier'"):
        select("clasifier", ["encoder.weight", "classifier.weight"])


@pytest.mark.parametrize("pattern", ["layers.[11-0]", "layers.[0-999999999]"])
def test_a_range_that_falls_or_is_vast_is_refused(pattern):
    with pytest.raises(WeightsmithError, match="must rise"):
        select(pattern, ["layers.1"])


def test_a_pattern_that_is_not_text_is_refused():
    with pytest.raises(WeightsmithError, match="is text"):
        select([0], ["0.weight"])
