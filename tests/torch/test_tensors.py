import pytest
import torch

import weightsmith as ws
from weightsmith.core.errors import InputError


@pytest.mark.parametrize("scale", [None, 4])
def test_a_parameter_that_numpy_cannot_take_is_encoded(scale):
    weight = torch.nn.Parameter(torch.arange(6, dtype=torch.bfloat16).reshape(2, 3))
    decoded = ws.decode(ws.encode(weight.T, scale=scale))
    assert (decoded.dtype.name, decoded.tolist()) == ("bfloat16", [[0, 3], [1, 4], [2, 5]])


def test_a_meta_tensor_is_not_encoded():
    with pytest.raises(InputError, match="meta tensor"):
        ws.encode(torch.ones(2, device="meta"))
