"""The keys of `state_dict()` in IDEA-Research/GroundingDINO, written with a shell's braces."""

import re

_BOTH = "{weight,bias}"
_DEFORMABLE = "{sampling_offsets,attention_weights,value_proj,output_proj}"
_ATTENTION = "{in_proj_weight,in_proj_bias,out_proj.weight,out_proj.bias}"


def authors_names(depths=(2, 2, 6, 2), text_layers=12, encoder_layers=6, decoder_layers=6, levels=4):
    def each(count, start=0):
        return "{" + ",".join(map(str, range(start, count))) + "}"

    encoder, decoder = each(encoder_layers), each(decoder_layers)
    blocks = "{" + ",".join(f"{s}.blocks.{b}" for s, depth in enumerate(depths) for b in range(depth)) + "}"
    bert = f"bert.encoder.layer.{each(text_layers)}"
    layers = f"""
        transformer.encoder.layers.{encoder}.self_attn.{_DEFORMABLE}
        transformer.encoder.{{layers,text_layers}}.{encoder}.{{norm1,linear1,linear2,norm2}}
        transformer.encoder.fusion_layers.{encoder}.layer_norm_{{v,l}}
        transformer.encoder.fusion_layers.{encoder}.attn.{{,values_,out_}}{{v,l}}_proj
        transformer.decoder.layers.{decoder}.cross_attn.{_DEFORMABLE}
        transformer.decoder.layers.{decoder}.{{norm1,catext_norm,norm2,linear1,linear2,norm3}}
        transformer.decoder.{{norm,ref_point_head.layers.0,ref_point_head.layers.1}}
        {{,transformer.decoder.}}bbox_embed.{decoder}.layers.{{0,1,2}}
        transformer.{{enc_output,enc_output_norm}}
        transformer.enc_out_bbox_embed.layers.{{0,1,2}}
        bert.{{embeddings.LayerNorm,pooler.dense}}
        {bert}.{{attention.self.query,attention.self.key,attention.self.value,intermediate.dense}}
        {bert}.{{attention.,}}output.{{dense,LayerNorm}}
        feat_map
        input_proj.{each(levels)}.{{0,1}}
        backbone.0.patch_embed.{{proj,norm}}
        backbone.0.layers.{blocks}.{{norm1,attn.qkv,attn.proj,norm2,mlp.fc1,mlp.fc2}}
        backbone.0.layers.{each(len(depths) - 1)}.downsample.norm
        backbone.0.norm{each(len(depths), 1)}
    """
    others = f"""
        transformer.{{level_embed,tgt_embed.weight}}
        transformer.encoder.text_layers.{encoder}.self_attn.{_ATTENTION}
        transformer.encoder.fusion_layers.{encoder}.gamma_{{v,l}}
        transformer.decoder.layers.{decoder}.{{ca_text,self_attn}}.{_ATTENTION}
        bert.embeddings.{{word,position,token_type}}_embeddings.weight
        backbone.0.layers.{blocks}.attn.relative_position_{{bias_table,index}}
        backbone.0.layers.{each(len(depths) - 1)}.downsample.reduction.weight
    """
    patterns = [f"{layer}.{_BOTH}" for layer in layers.split()] + others.split()
    return [name for pattern in patterns for name in _expand(pattern)]


def _expand(pattern):
    if not (braces := re.search(r"\{(.*?)\}", pattern)):
        return [pattern]
    before, after = pattern[: braces.start()], pattern[braces.end() :]
    return [name for choice in braces[1].split(",") for name in _expand(before + choice + after)]
