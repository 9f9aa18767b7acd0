"""A GroundingDINO that exports in seconds."""

import torch
import transformers


def tiny_grounding_dino(**changes):
    torch.manual_seed(0)
    config = transformers.GroundingDinoConfig(
        backbone_config=transformers.SwinConfig(
            embed_dim=8, depths=[1, 2, 1], num_heads=[1, 2, 2], window_size=3, out_indices=[2, 3]
        ),
        text_config=transformers.BertConfig(
            vocab_size=1100, hidden_size=16, num_hidden_layers=1, num_attention_heads=1, intermediate_size=16
        ),
        d_model=64,
        num_feature_levels=3,
        num_queries=12,
        encoder_layers=1,
        decoder_layers=2,
        encoder_ffn_dim=32,
        decoder_ffn_dim=32,
        encoder_attention_heads=2,
        decoder_attention_heads=2,
        **changes,
    )
    return perturbed(transformers.GroundingDinoForObjectDetection(config))


def perturbed(model, amount=0.05):
    """A fresh model's box heads are zero, which would hide the decoder from a comparison."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(amount * torch.randn_like(parameter))
    return model.eval()
