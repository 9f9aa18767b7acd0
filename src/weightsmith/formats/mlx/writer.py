"""The widths that each module may take in MLX, and its tensors."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from weightsmith.core.dtypes import DTYPES
from weightsmith.core.errors import InputError
from weightsmith.core.joined import stack
from weightsmith.core.notes import note
from weightsmith.core.tensor import Tensor
from weightsmith.formats.gguf.config import Config
from weightsmith.formats.gguf.families import family_of
from weightsmith.formats.gguf.families.llama import Llama
from weightsmith.formats.gguf.presets import HEAD, TABLES
from weightsmith.formats.gguf.tensors import TensorMapper
from weightsmith.formats.mlx.config import mlx_config
from weightsmith.formats.mlx.names import FAMILIES, mlp_splits, mlx_name, text_config, text_name
from weightsmith.formats.modules import EXPERT, TOWER, family_name, modules_in, stacks_in
from weightsmith.formats.packed import (
    LEAST_GROUP,
    FolderChoices,
    Request,
    group_size_for,
    unrounded,
    weighted,
)
from weightsmith.quant.choices import LEFT_OUT
from weightsmith.quant.model import Matrix, MatrixSet, QuantizedModel
from weightsmith.quant.packing import pack_codes
from weightsmith.quant.schemes.integer import IntegerScheme
from weightsmith.quant.schemes.scheme import Scheme

_WIDTHS = {f"int{bits}": bits for bits in (2, 3, 4, 5, 6, 8)}
PRECISIONS = tuple(_WIDTHS)
_USUAL_GROUP = 64
_SCALED = "per_layer_model_projection"  # which older releases of mlx-lm cannot quantise


@dataclass(frozen=True, kw_only=True)
class Mlx(FolderChoices):
    """A set is one module of mlx-lm's, which may be a stack of experts."""

    library = "mlx"
    settings: dict[str, Any]

    @staticmethod
    def of(request: Request) -> "Mlx":
        checkpoint, name = request.checkpoint, family_name(request.config)
        settings, tables, matrices, others = _survey(request)
        splits, stacks = (
            [*stacks_in(request.config), *mlp_splits(request.config)],
            defaultdict[str, dict[str, Matrix]](dict),
        )
        modules = weighted({k: v for x in matrices for k, v in modules_in(x, checkpoint[x], splits).items()})
        if odd := set(matrices) - {each.source for each in modules.values()}:
            raise InputError(f"{request.label}: mlx-lm has no place for {min(odd)!r}, as it is stored here.")
        for module, matrix in modules.items():
            stacks[mlx_name(module, name)][module] = matrix
        whys = {key: _why_kept(request, own) for key, own in stacks.items()}
        if all(whys.values()):
            raise InputError(
                f"There is no matrix to round: each is left out, or has rows that are no multiple of "
                f"{LEAST_GROUP}."
            )
        every = {module: x for key, own in stacks.items() if not whys[key] for module, x in own.items()}
        size = group_size_for(every, request.group_size, _USUAL_GROUP)
        schemes = [
            IntegerScheme(0, (1 << bits) - 1, has_offset=True, group_size=size, scale_type=request.dtype)
            for precision, bits in _WIDTHS.items()
            if request.precision in (precision, None)
        ]
        sets = {key: MatrixSet(list(own.values()), schemes) for key, own in stacks.items() if not whys[key]}
        kept = {mlx_name(key, name): checkpoint[key] for key in others} | {
            f"{key}.weight": _stacked({module: each.weights for module, each in own.items()})
            for key, own in stacks.items()
            if whys[key]
        }
        kept = unrounded(kept, request.dtype)
        return Mlx(
            request=request,
            modules=modules,
            settings=settings,
            sets=sets,
            kept=kept,
            reasons={module: why for key, why in whys.items() if why for module in stacks[key]},
            weights=sum(each.size for each in kept.values()) + sum(each.size for each in sets.values()),
            kept_bytes=sum(each.nbytes for each in kept.values()),
            vocabulary=[key for key, each in sets.items() if each.matrices[0].source in tables],
        )

    def name_of(self, scheme: Scheme) -> str:
        return f"int{scheme.code_bits}"

    def tensors(self, model: QuantizedModel) -> dict[str, Tensor]:
        stacks, family = defaultdict[str, dict[str, Tensor]](dict), family_name(self.request.config)
        for module, scheme in self.by_module(model.schemes).items():
            for leaf, tensor in self._packed(self.modules[module], scheme, model).items():
                stacks[f"{mlx_name(module, family)}.{leaf}"][module] = tensor
        return self.kept | {name: _stacked(own) for name, own in stacks.items()}

    def config(self, schemes: Mapping[str, Scheme]) -> dict[str, Any]:
        def fields(scheme: Scheme) -> dict[str, Any]:
            return {"group_size": scheme.group_size, "bits": scheme.code_bits, "mode": "affine"}

        usual = max(set(schemes.values()), key=lambda each: (list(schemes.values()).count(each), each.bits))
        own = fields(usual) | {name: fields(each) for name, each in schemes.items() if each != usual}
        return self.settings | {"quantization": own, "quantization_config": own}

    def _packed(self, matrix: Matrix, scheme: Scheme, model: QuantizedModel) -> dict[str, Tensor]:
        (outputs, inputs), codes, dtype = matrix.weights.shape, model.codes[matrix], scheme.scale_type
        groups, bits = (outputs, inputs // (scheme.group_size or inputs)), scheme.code_bits
        words = outputs, inputs * bits // 32
        return {
            "weight": self._encoded(codes, DTYPES["uint32"], words, lambda x: pack_codes(x.codes, bits)),
            "scales": self._encoded(codes, dtype, groups, lambda x: x.scales.astype(dtype)),
            "biases": self._encoded(codes, dtype, groups, lambda x: (-x.offsets).astype(dtype)),  # type: ignore[operator]
        }


def _survey(request: Request) -> tuple[dict[str, Any], set[str], list[str], list[str]]:
    """Return the config, and the names of the vocabulary's tables, of all matrices, and of other tensors.

    The family's description for GGUF says which tensors the language model needs, and checks their shapes.
    """
    checkpoint, name = request.checkpoint, family_name(request.config)
    if name not in FAMILIES:
        raise InputError(
            f"{request.label} is a {name} model. MLX is written for {', '.join(FAMILIES)}. For others, use "
            "`mlx_lm.convert`."
        )
    family = family_of(Config(request.label, text_config(request.config), "MLX"), checkpoint)
    assert isinstance(family, Llama)
    mapper = TensorMapper(checkpoint, family, request.label)
    tensors = mapper.tensors(needs_head=True)
    if any(map(TOWER.match, mapper.left_out())):
        note("Only the language model was written, which is all that mlx-lm runs.")
    needed = {x: each.is_matrix for each in tensors.values() for x in each.sources if "mtp." not in x}
    if odd := [x for x in needed if not text_name(x).startswith(("model.", "lm_head."))]:
        raise InputError(f"{request.label} has {odd[0]!r}, and mlx-lm runs only a model that writes text.")
    return (
        mlx_config(family, name, is_tied=HEAD not in tensors),
        {source for key in (*TABLES, HEAD) if key in tensors for source in tensors[key].sources},
        [source for source, is_matrix in needed.items() if is_matrix],
        [source for source, is_matrix in needed.items() if not is_matrix],
    )


def _why_kept(request: Request, modules: Mapping[str, Matrix]) -> str | None:
    name, first = next(iter(modules.items()))
    if any(each.source in request.excluded for each in modules.values()):
        return LEFT_OUT
    if name.endswith(_SCALED):
        return "not every mlx-lm takes it"
    width = first.weights.shape[1]
    return f"its rows of {width:,} fit no group" if width % LEAST_GROUP else None


def _stacked(modules: Mapping[str, Tensor]) -> Tensor:
    first, tensors = next(iter(modules)), list(modules.values())
    return stack(tensors) if EXPERT.fullmatch(first) else tensors[0]
