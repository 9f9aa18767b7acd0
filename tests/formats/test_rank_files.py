"""Plain tensors beside the DTensors in each rank's file."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import weightsmith as ws

WHOLE = torch.arange(12.0).reshape(4, 3)


def save_ranks(folder, plain):
    for rank, own in enumerate(plain):
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=2)
        try:
            weight = DTensor.from_local(
                WHOLE.chunk(2)[rank].clone(), init_device_mesh("cpu", (2,)), [Shard(0)]
            )
            torch.save({"weight": weight, "own": own}, folder / f"rank_{rank}.pt")
        finally:
            dist.destroy_process_group()
    return folder / "rank_0.pt"


def test_statistics_that_each_rank_keeps_are_those_of_the_first(tmp_path):
    found = ws.load(save_ranks(tmp_path, [torch.ones(3), torch.zeros(3)]))
    np.testing.assert_array_equal(found["weight"], WHOLE)
    np.testing.assert_array_equal(found["own"], np.ones(3))


def test_a_matrix_that_differs_between_ranks_is_not_taken_from_the_first(tmp_path):
    tables = torch.randn(2, 4, 4096)
    tables[:, 0] = 0
    path = save_ranks(tmp_path, [table.clone() for table in tables])
    with pytest.raises(ws.WeightsmithError, match="each rank has other values for own"):
        ws.convert(path, tmp_path / "out.safetensors")
