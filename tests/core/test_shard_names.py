"""The names of shards and indexes, as transformers and diffusers write them."""

import pytest

from weightsmith.core.shard_names import unsharded


@pytest.mark.parametrize(
    ("name", "whole"),
    [
        ("model-00001-of-00001.safetensors", "model.safetensors"),
        ("unet/model.fp16-00002-of-00003.bin", "unet/model.fp16.bin"),
        ("model-00002-of-00003.fp16.safetensors", "model.fp16.safetensors"),
        ("model.safetensors.index.json", "model.safetensors"),
        ("model.safetensors.index.fp16.json", "model.fp16.safetensors"),
        ("fold1-of-5.safetensors", "fold1-of-5.safetensors"),
    ],
)
def test_a_shard_or_an_index_leads_to_the_name_of_its_model(name, whole):
    assert unsharded(name) == whole
