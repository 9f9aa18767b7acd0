"""Random adapters, and the logits that peft computes with them."""

import copy

import peft
import torch
import transformers as tf

TOKENS = torch.arange(3, 43)[None]


def adapted(model, folder, spread=0.1, **settings):
    """Saves a random adapter, and returns the model with it."""
    torch.manual_seed(0)
    wrapped = peft.get_peft_model(
        copy.deepcopy(model), peft.LoraConfig(**{"r": 4, "lora_alpha": 7} | settings)
    )
    with torch.no_grad():
        for weight in wrapped.parameters():
            weight += weight.requires_grad * spread * torch.randn_like(weight)
    wrapped.save_pretrained(folder)
    return wrapped.eval()


@torch.no_grad()
def logits(model):
    return model(input_ids=TOKENS).logits


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-5 * expected.abs().max().item(), rtol=0)


def loaded(folder, kind=tf.AutoModelForCausalLM):
    model, found = kind.from_pretrained(folder, attn_implementation="eager", output_loading_info=True)
    assert not any(found.values())
    return model
