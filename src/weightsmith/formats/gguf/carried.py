"""A GGUF file as the source of another, which gets its metadata and every tensor that is not rounded."""

import math
import re
from functools import partial

from gguf import GGMLQuantizationType

from weightsmith.core.errors import InputError
from weightsmith.formats.gguf.conversion import Conversion
from weightsmith.formats.gguf.header import Header
from weightsmith.formats.gguf.parts import Converted, Stored
from weightsmith.formats.model import Model

_ROUNDED = ("F32", "F16", "BF16", "Q8_0")  # which loses too little to matter
_COPIED = ("MXFP4",)  # as models are released
# Weights that llama.cpp runs only in floats, or that steer too much for their size. llama-quantize leaves the
# same ones. Most are routers, convolutions and tables of positions.
_FLOATS = (
    r"norm(_[a-z]+)?\.weight|ffn_gate_(inp|tid2eid)\.|engram_gate\.|altup|laurel|per_layer_model_proj|ssm_conv1d"
    r"|shortconv\.conv\.|conv2d_spatial\.|^a\.(conv1d|gen\.wav\.quant)\.|conv_dw|indexer\.[kq]_proj\."
    r"|time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused)\.|attn_rel_b\.|position_embd|^token_types\."
    r"|sam\.(pos_embd|neck\.|net_)|\.rel_pos|\.patch_(embd|merger)|a\.rvq\.codebook|mm\.a\.code_embd"
)
_FLOATS_OF = {
    "glm5-next": r"hc_|indexer.(attn_[qk]|proj|compressor)|ssm_([fg]_[ab]|beta)\.|attn_(kv_a_mqa|[kv]_b)\.",
    "inkling2(_loop)?": r"_(conv|clip|res_query|rel_bias)\.weight|\.loop_",
    "kimi-k31": r"indexer\.(attn_q_b|attn_k|proj)",
    "limite": r"attn_(ve_)?gate\.|mudd_",
    "metis16": r"^(depth_mem|cont)_|stream_embd|attn_pass_lora|ffn_exp_embd|hc_",
    "vllm-decision2": r"^decision\.",
    "xing4_0": r"hc_",
    "zaya1": r"ffn_router_|cca_conv_grp",
}


def conversion_of(model: Model) -> Conversion:
    """Return a GGUF model as it is, in one file or split. Raises if llama.cpp would not take it for one."""
    if model.part:
        raise InputError(f"{model.label} {model.part}")
    blobs = [model.tree.blob(path) for path in sorted(model.storages)]
    headers = list(map(Header, blobs))
    if not all(each.is_current for each in headers):
        raise InputError(
            f"{model.label} is big-endian or of GGUF's first version, which llama.cpp does not load here. "
            "Convert the model again."
        )
    architecture, kind = (headers[0].metadata.get(f"general.{key}") for key in ("architecture", "type"))
    if architecture is None or kind in ("adapter", "imatrix"):
        raise InputError(f"{model.label} is {f'an {kind}, and ' if kind else ''}no model for llama.cpp.")
    own = [names for known, names in _FLOATS_OF.items() if re.fullmatch(known, architecture)]
    floats, tensors = re.compile("|".join([_FLOATS, *own])), {}
    for blob, header in zip(blobs, headers, strict=True):
        for entry in header.entries:
            name, tensor, type = (
                entry.name,
                model.checkpoint[entry.name],
                GGMLQuantizationType(entry.type_code),
            )
            size = Stored(type, entry.shape, list).nbytes
            stored = Stored(type, entry.shape, partial(blob.chunks, header.data_start + entry.offset, size))
            is_weight = (
                name.endswith("weight") and math.prod(entry.shape[:-1]) > 1 and not floats.search(name)
            )
            is_matrix = is_weight and type.name in _ROUNDED and tensor.shape == entry.shape and size > 0
            tensors[name] = Converted(tensor, (name,), is_matrix, stored=stored)
    return Conversion(tensors, [], headers[0])


def require_unquantised(model: Model) -> None:
    for name, encoding in model.encodings.items():
        if encoding.dtype not in (*_ROUNDED, *_COPIED):
            raise InputError(
                f"{model.label} is already quantised: {name!r} is {encoding.dtype}, and to round it again "
                "would add one loss to another. Start from a file in F32, F16, BF16 or Q8_0."
            )
