"""The meta device stands in for a GPU."""

import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

from weightsmith.torch.live import moved_to

MODEL = nn.Linear(2, 2, device="meta")


def test_inputs_on_the_cpu_follow_the_model():
    x = torch.ones(2)
    moved = moved_to(MODEL, {"query": x, "key": x, "packed": pack_sequence([x]), "flag": True})
    assert moved["query"].is_meta
    assert moved["query"] is moved["key"]
    assert (moved["packed"].data.is_meta, moved["packed"].batch_sizes.is_cpu) == (True, True)
    assert moved["flag"] is True


def test_inputs_that_were_placed_stay_where_they_are():
    _, lengths = moved_to(MODEL, (torch.ones(2, device="meta"), torch.ones(2)))
    assert lengths.is_cpu
