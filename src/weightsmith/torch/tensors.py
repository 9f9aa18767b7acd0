"""Arrays to torch tensors and back, sharing memory where they can."""

import torch

from weightsmith.core.dtypes import DTYPES, Array, as_bytes, bits_of, name_of, pack_bits, unpack_bits
from weightsmith.core.errors import InputError

_FLOAT4 = DTYPES["float4_e2m1fn"]  # torch keeps these in pairs, so its last axis is half as long


def to_torch(name: str, array: Array) -> torch.Tensor:
    if array.dtype == _FLOAT4 and array.ndim and array.shape[-1] % 2 == 0:
        pairs = torch.from_numpy(pack_bits(array)).reshape(*array.shape[:-1], array.shape[-1] // 2)
        return pairs.view(torch.float4_e2m1fn_x2)
    dtype = getattr(torch, name_of(array.dtype), None)
    if dtype is None or bits_of(array.dtype) < 8:
        raise InputError(f"torch cannot hold {name!r}, which is {array.dtype}. Load it as a NumPy array.")
    if array.size == 0:
        return torch.empty(array.shape, dtype=dtype)
    return torch.from_numpy(as_bytes(array)).view(dtype).reshape(array.shape)


def to_numpy(name: str, tensor: torch.Tensor) -> Array:
    if tensor.is_meta:
        raise InputError(f"{name!r} is a meta tensor: it has a shape and no data. Load its values first.")
    tensor = tensor.detach().cpu()
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    flat = tensor.resolve_conj().resolve_neg().contiguous().reshape(-1)
    data: Array = flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()
    if tensor.dtype == torch.float4_e2m1fn_x2:
        shape = (*tensor.shape[:-1], 2 * tensor.shape[-1]) if tensor.ndim else (2,)
        return unpack_bits(data, _FLOAT4, 0, 2 * data.size).reshape(shape)
    dtype = DTYPES.get(str(tensor.dtype).removeprefix("torch."))
    if dtype is None:
        raise InputError(f"{name!r} is {tensor.dtype}, which no weight format holds. Cast it first.")
    return data.view(dtype).reshape(tuple(tensor.shape))
