"""compressed-tensors, which vLLM, SGLang and transformers load. It keeps to what vLLM's kernels take."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from weightsmith.core.dtypes import DTYPES, as_float32, is_float
from weightsmith.core.errors import InputError, UsageError
from weightsmith.core.notes import note
from weightsmith.core.roles import role_of
from weightsmith.core.tensor import ArrayTensor, Role, Tensor
from weightsmith.core.units import some_of
from weightsmith.formats.configs import stores_inputs_first, text_setting
from weightsmith.formats.modules import EXPERT, TOWER, loads_only_stacks, modules_in, stacks_in
from weightsmith.formats.packed import (
    LEAST_GROUP,
    FolderChoices,
    Request,
    group_size_for,
    unrounded,
    weighted,
)
from weightsmith.quant.choices import LEFT_OUT, UNMEASURED
from weightsmith.quant.model import Matrix, MatrixSet, QuantizedModel
from weightsmith.quant.packing import pack_codes
from weightsmith.quant.schemes.floating import FloatingScheme
from weightsmith.quant.schemes.integer import IntegerScheme
from weightsmith.quant.schemes.scheme import Quantized, Scheme

_WIDTHS = {"w4a16": 4, "w8a16": 8}
PRECISIONS = (*_WIDTHS, "fp8", "nvfp4")
_USUAL_GROUP, _FEWEST_OUTPUTS = 128, 64
_FP8, _FP4 = DTYPES["float8_e4m3fn"], DTYPES["float4_e2m1fn"]

# The modules that vLLM joins, after its own name for the whole.
_JOINED = (
    ("qkv_proj", "q_proj", "k_proj", "v_proj", "query", "key", "value"),
    ("gate_up_proj", "gate_proj", "up_proj", "w1", "w3"),
    ("in_proj_qkvz", "in_proj_qkv", "in_proj_z"),
    ("in_proj_ba", "in_proj_b", "in_proj_a"),
    ("fused_qkv_a_proj", "q_a_proj", "kv_a_proj_with_mqa"),
)
_EXPERTS = "experts"  # the one set of them all, since transformers reads one scheme for all
_IN_BLOCK = re.compile(r"(?:(?:model|language_model|transformer|backbone)\.)*(.+?)\.(\d+)\.(.+)")
_ROUTER = re.compile(r".*\.(gate|gate\.wg|router(\.\w+)?|shared_expert_gate)$")
_PREDICTOR = re.compile(r"(?:model\.)?(mtp\w*)\.")
_OUTSIDE_BLOCKS = r"re:(?!.*\.\d+\.)"


@dataclass(frozen=True, kw_only=True)
class CompressedTensors(FolderChoices):
    @staticmethod
    def of(request: Request, unreached: Collection[str] = ()) -> "CompressedTensors":
        """Round the linear layers of the language model's blocks, but for routers and the `unreached`."""
        checkpoint, modules = request.checkpoint, weighted(_modules(request))
        joined = defaultdict[str, dict[str, Matrix]](dict)
        for name, matrix in modules.items():
            joined[_joined_name(name)][name] = matrix
        whys = {name: _why_kept(request, own, name in unreached) for name, own in joined.items()}
        rounded = {name: own for name, own in joined.items() if not whys[name]}
        if not rounded:
            raise InputError(
                f"{request.label} has no linear layer to round: each is left out, or too narrow for vLLM."
            )
        every = {name: matrix for own in rounded.values() for name, matrix in own.items()}
        group_size = group_size_for(every, request.group_size, _USUAL_GROUP)
        sets = {
            name: MatrixSet(list(own.values()), _schemes(request, group_size, own.values()))
            for name, own in rounded.items()
        }
        if _EXPERTS in joined and (fault := _fault_in_transformers(request, _EXPERTS in sets)):
            note(f"This folder is for vLLM. transformers {fault}. For it, use `convert --dequantize`.")
        sources = {each.source for each in every.values()}
        is_tied = text_setting(request.config, "tie_word_embeddings")
        names = checkpoint.distinct() if is_tied else checkpoint
        kept = unrounded({name: checkpoint[name] for name in names if name not in sources}, request.dtype)
        return CompressedTensors(
            request=request,
            modules=modules,
            sets=sets,
            kept=kept,
            reasons={module: why for name, why in whys.items() if why for module in joined[name]},
            weights=sum(checkpoint[name].size for name in (*kept, *sources)),
            kept_bytes=sum(each.nbytes for each in kept.values()) + 16 * len(every),  # with the shapes
        )

    def sparing(self, unmeasured: Iterable[str]) -> "CompressedTensors":
        """Keep them in floats, since they may serve other inputs than text.

        vLLM needs every expert, and the keys and values that a layer holds though it reads another's.
        """
        names = set(unmeasured)
        needed = {name for name in names if name == _EXPERTS or _shares_keys(self.request, name)}
        return FolderChoices.sparing(self.of(self.request, names - needed), needed)

    def name_of(self, scheme: Scheme) -> str:
        return self.request.precision or f"w{scheme.code_bits}a16"

    def tensors(self, model: QuantizedModel) -> dict[str, Tensor]:
        return self.kept | {
            f"{name}.{leaf}": tensor
            for name, scheme in self.by_module(model.schemes).items()
            for leaf, tensor in self._packed(self.modules[name], scheme, model).items()
        }

    def config(self, schemes: Mapping[str, Scheme]) -> dict[str, Any]:
        alike, kinds = defaultdict[str, list[str]](list), {}
        for name in sorted(schemes, key=lambda name: name != _EXPERTS):  # transformers takes the first
            alike[self.name_of(schemes[name])].append(name)
            kinds[self.name_of(schemes[name])] = _settings(schemes[name])
        # Some releases of vLLM try a class before the parts of a joined module, so a mix names no class.
        groups = {
            kind: {"targets": _patterns(names) if len(alike) > 1 else ["Linear"], **kinds[kind]}
            for kind, names in alike.items()
        }
        settings = {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": next(iter(kinds.values()))["format"],
            "config_groups": groups,
            "ignore": self.ignored(),
        }
        return self.request.config | {"quantization_config": settings}

    def ignored(self) -> list[str]:
        """Return patterns for all that stays in floats, which hold however a runtime wraps the model."""
        depth, aside = _depth(self.request), dict[str, None]()
        for name in self.kept:
            if found := TOWER.match(name) or _PREDICTOR.match(name):
                aside[rf"re:(.*\.)?{found[1]}\..*"] = None
            elif (found := _IN_BLOCK.fullmatch(name)) and int(found[2]) >= depth:
                aside[rf"re:(.*\.)?{re.escape(found[1])}\.{found[2]}\..*"] = None
        kept = sorted({_joined_name(x) for x in self.modules if not _ROUTER.match(x)} - self.sets.keys())
        aside |= {f"re:{_ROUTER.pattern}": None for name in self.modules if _ROUTER.match(name)}
        return ["lm_head", _OUTSIDE_BLOCKS, *aside, *_patterns(kept)]

    def require_linear(self, layers: Mapping[str, str | None], loaded: Container[str]) -> None:
        """Refuse a model that transformers would load wrongly, given its linear `layers`' tensors."""

        def matches(patterns: Iterable[str], name: str) -> bool:
            return any(re.match(each.removeprefix("re:"), name) for each in patterns)

        ignored, owners = (
            self.ignored(),
            {x.source: n for n, each in self.sets.items() for x in each.matrices},
        )
        packed = {name: source or name for name, source in layers.items() if not matches(ignored, name)}
        meant = {source for source, owner in owners.items() if owner != _EXPERTS and source in loaded}
        odd = meant - set(packed.values())
        for name, source in packed.items():
            is_named = source in owners and (
                self.request.precision or matches(_patterns([owners[source]]), name)
            )
            odd |= set() if is_named else {source}
        if odd:
            raise InputError(
                f"{self.request.label}: compressed-tensors is for plain linear layers, and transformers "
                f"loads these in another way, or under other names: {some_of(sorted(odd), 3)}. Leave them in "
                "floats with --exclude, or write GGUF."
            )

    def _packed(self, matrix: Matrix, scheme: Scheme, model: QuantizedModel) -> dict[str, Tensor]:
        (outputs, inputs), codes, bits = matrix.weights.shape, model.codes[matrix], scheme.code_bits

        def tensor(dtype: str, length: int, encode: Callable[[Quantized], Any]) -> Tensor:
            return self._encoded(codes, DTYPES[dtype], (outputs, length), encode)

        def packed(dtype: str, word: int) -> Tensor:
            return tensor(
                dtype, inputs * bits // word, lambda x: pack_codes(scheme.code_words(x.codes), bits)
            )

        scales = tensor(
            scheme.scale_type.name,
            inputs // (scheme.group_size or inputs),
            lambda x: (x.scales * scheme.global_scale).astype(scheme.scale_type),
        )
        if isinstance(scheme, IntegerScheme):
            shape = ArrayTensor(np.array([outputs, inputs], np.int64))
            return {"weight_packed": packed("int32", 32), "weight_scale": scales, "weight_shape": shape}
        if bits == 8:
            return {"weight": packed(_FP8.name, 8), "weight_scale": scales}
        shared = ArrayTensor(np.array([scheme.global_scale], np.float32))
        return {"weight_packed": packed("uint8", 8), "weight_scale": scales, "weight_global_scale": shared}


def _modules(request: Request) -> dict[str, Matrix]:
    """Return the matrices of the language model's blocks. Raises if some cannot be made linear modules."""
    modules: dict[str, Matrix] = {}
    for name, tensor in request.checkpoint.items():
        found = _IN_BLOCK.fullmatch(name.removesuffix(".weight"))
        if not found or int(found[2]) >= _depth(request) or TOWER.match(name) or _PREDICTOR.match(name):
            continue
        if not is_float(tensor.dtype) or role_of(name, tensor) is not Role.WEIGHT:
            continue
        own = modules_in(name, tensor, stacks_in(request.config))
        is_stack = not own and tensor.ndim == 3 and min(tensor.shape[1:]) >= LEAST_GROUP
        if name not in request.excluded and (is_stack or (own and stores_inputs_first(request.config, name))):
            raise InputError(
                f"{request.label}: {name!r} is {'a stack of experts' if is_stack else 'a Conv1D'}, in a "
                "layout that Weightsmith cannot make into linear layers. Write GGUF instead."
            )
        modules |= own
    return modules


def _depth(request: Request) -> float:
    """Return the number of blocks that run, where later ones predict further tokens."""
    predicts = text_setting(request.config, "num_nextn_predict_layers")
    return (predicts and text_setting(request.config, "num_hidden_layers")) or math.inf


def _shares_keys(request: Request, joined_name: str) -> bool:
    shared, found = text_setting(request.config, "num_kv_shared_layers"), _IN_BLOCK.fullmatch(joined_name)
    if not (shared and found and joined_name.endswith("qkv_proj")):
        return False
    return bool(int(found[2]) >= text_setting(request.config, "num_hidden_layers") - shared)


def _joined_name(module: str) -> str:
    parent, _, leaf = module.rpartition(".")
    whole = next((names[0] for names in _JOINED if leaf in names), leaf)
    return _EXPERTS if EXPERT.fullmatch(module) else f"{parent}.{whole}"


def _why_kept(request: Request, joined: Mapping[str, Matrix], is_unreached: bool) -> str | None:
    left = [name for name, each in joined.items() if each.source in request.excluded]
    if left and (rest := [name for name in joined if name not in left]):
        raise UsageError(
            f"{some_of(left, 2)} cannot stay in floats without {some_of(rest, 2)}, as they are run as one. "
            "Leave out all of them, or none."
        )
    if left or is_unreached:
        return LEFT_OUT if left else UNMEASURED
    for name, matrix in joined.items():
        outputs, inputs = matrix.weights.shape
        if _ROUTER.fullmatch(name):
            return "a router"
        if ".indexer." in name or f"{name.rpartition('.')[0]}.dt_proj.weight" in request.checkpoint:
            return "vLLM runs it only in floats"
        if outputs < _FEWEST_OUTPUTS or outputs % LEAST_GROUP or inputs % LEAST_GROUP:
            return f"vLLM's kernels do not take {outputs:,} by {inputs:,}"
    return None


def _fault_in_transformers(request: Request, rounds_experts: bool) -> str | None:
    if loads_only_stacks(request.config):
        return "cannot load this family's experts once they are quantised" if rounds_experts else None
    if not rounds_experts:
        return "cannot load experts in floats beside quantised layers"
    is_nvfp4 = request.precision == "nvfp4"
    return "drops the global scales of NVFP4 experts, and so runs them wrongly" if is_nvfp4 else None


def _schemes(request: Request, group_size: int, matrices: Iterable[Matrix]) -> list[Scheme]:
    if request.precision == "fp8":
        return [FloatingScheme(_FP8, scale_type=request.dtype)]
    if request.precision == "nvfp4":
        largest = max(np.abs(as_float32(x)).max() for each in matrices for x in each.weights.chunks())
        return [FloatingScheme(_FP4, group_size=16, scale_type=_FP8).reaching(float(largest))]
    return [
        IntegerScheme(-(1 << bits - 1), (1 << bits - 1) - 1, group_size=group_size, scale_type=request.dtype)
        for name, bits in _WIDTHS.items()
        if request.precision in (name, None)
    ]


def _settings(scheme: Scheme) -> dict[str, Any]:
    def arguments(kind: str, strategy: str, **more: Any) -> dict[str, Any]:
        fixed = {"num_bits": scheme.code_bits, "type": kind, "symmetric": True, "strategy": strategy}
        return fixed | {"group_size": scheme.group_size, "dynamic": False} | more

    if isinstance(scheme, IntegerScheme):
        format, weights, inputs = "pack", arguments("int", "group"), None
    elif scheme.code_bits == 8:
        format, weights = "float", arguments("float", "channel")
        inputs = arguments("float", "token", dynamic=True)
    else:
        format, inputs = "nvfp4-pack", None
        weights = arguments("float", "tensor_group", scale_dtype="torch.float8_e4m3fn")
    return {"format": f"{format}-quantized", "weights": weights, "input_activations": inputs}


def _patterns(joined_names: Collection[str]) -> list[str]:
    """Return a pattern for each kind of module, which names its parts and also the whole."""
    numbers = defaultdict[tuple[str, str], list[int]](list)
    for found in filter(None, map(_IN_BLOCK.fullmatch, joined_names)):
        parent, dot, leaf = found[3].rpartition(".")
        leaves = next((names for names in _JOINED if leaf in names), (re.escape(leaf),))
        numbers[found[1], f"{re.escape(parent + dot)}({'|'.join(leaves)})"].append(int(found[2]))
    return [r"re:.*\.experts\.\d+\.\w+$"] * (_EXPERTS in joined_names) + [
        rf"re:(.*\.)?{re.escape(blocks)}\.({'|'.join(map(str, sorted(own)))})\.{kind}$"
        for (blocks, kind), own in numbers.items()
    ]
