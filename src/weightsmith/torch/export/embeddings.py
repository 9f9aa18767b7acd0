"""The modules of a sentence-transformers model, which turn its token states into `sentence_embedding`."""

import posixpath
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from weightsmith.core.checkpoint import load_all
from weightsmith.core.errors import InputError
from weightsmith.core.notes import note
from weightsmith.formats.configs import WEIGHTS, ModelFiles
from weightsmith.formats.registry import read_model
from weightsmith.formats.sentence_modules import MODULES, SETTINGS, SentenceModule, embedders_modules
from weightsmith.sources.generators import EMBEDDING, ENCODED, MASK
from weightsmith.sources.source import Source
from weightsmith.torch.errors import explained
from weightsmith.torch.export.recipe import Recipe, Tensors
from weightsmith.torch.export.signatures import forward_options
from weightsmith.torch.tensors import to_torch

_TOKENS, _LAYERS = "token_embeddings", "all_layer_embeddings"
_OWN_WAY = "Load the model in Python, and give weightsmith.torch.export_onnx an example."


def _mean(states: Tensor, weights: Tensor, power: float = 1) -> Tensor:
    total = weights.sum(1).clamp(min=1e-9)
    return (states * weights).sum(1) / (total if power == 1 else total**power)


# Each takes states as [batch, sequence, width], and a mask of floats as [batch, sequence, 1], which may pad
# either side. A running sum of the mask numbers the real tokens from 1.
_POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda states, mask: (states * (mask * (mask.cumsum(1) == 1))).sum(1),
    "lasttoken": lambda states, mask: (states * (mask * (mask.cumsum(1) == mask.sum(1, True)))).sum(1),
    "max": lambda states, mask: states.masked_fill(mask == 0, -torch.inf).amax(1),
    "mean": _mean,
    "mean_sqrt_len_tokens": partial(_mean, power=0.5),
    "weightedmean": lambda states, mask: _mean(states, mask * mask.cumsum(1)),
}


class _Step(nn.Module):
    """A module that maps one feature to another. Its weights have the names that the library saves."""

    def __init__(self, module: SentenceModule) -> None:
        super().__init__()
        self.reads = module.settings.get("module_input_name", EMBEDDING)
        self.writes = module.settings.get("module_output_name") or self.reads

    def forward(self, features: dict[str, Any]) -> Tensor:
        value: Tensor = features[self.reads]
        return value


class _Pooling(_Step):
    def __init__(self, module: SentenceModule) -> None:
        super().__init__(module)
        self.reads, self.modes = _TOKENS, module.pooling_modes
        if unknown := [mode for mode in self.modes if mode not in _POOLINGS]:
            raise ValueError(f"the pooling mode {unknown[0]!r} is not known")
        if not module.settings.get("include_prompt", True):
            raise ValueError("its include_prompt is false, and a graph cannot tell where a prompt ends")

    def forward(self, features: dict[str, Any]) -> Tensor:
        mask = features[MASK].unsqueeze(-1).to(features[_TOKENS].dtype)
        return torch.cat([_POOLINGS[mode](features[_TOKENS], mask) for mode in self.modes], -1)


class _WeightedLayerPooling(_Step):
    def __init__(self, module: SentenceModule) -> None:
        super().__init__(module)
        self.reads = self.writes = _TOKENS
        self.start = module.settings.get("layer_start", 4)
        count = module.settings.get("num_hidden_layers", 12) + 1 - self.start
        self.layer_weights = nn.Parameter(torch.empty(count))

    def forward(self, features: dict[str, Any]) -> Tensor:
        if not features[_LAYERS]:  # the library then passes over this module too
            return super().forward(features)
        layers = torch.stack(features[_LAYERS][self.start :], -1)
        return (layers * self.layer_weights).sum(-1) / self.layer_weights.sum()


class _Dense(_Step):
    def __init__(self, module: SentenceModule) -> None:
        super().__init__(module)
        settings = module.settings
        sizes = settings["in_features"], settings["out_features"]
        self.linear = nn.Linear(*sizes, bias=settings.get("bias", True))
        name = settings.get("activation_function", "torch.nn.Tanh")
        if not (name.startswith("torch.nn.") and (kind := getattr(nn, name.rpartition(".")[2], None))):
            raise ValueError(f"the activation {name} is not one of torch.nn's")
        self.activation_function = kind()
        self.residual: nn.Module | None = None
        if settings.get("use_residual"):
            self.residual = nn.Identity() if sizes[0] == sizes[1] else nn.Linear(*sizes, bias=False)

    def forward(self, features: dict[str, Any]) -> Tensor:
        result: Tensor = self.activation_function(self.linear(features[self.reads]))
        return result if self.residual is None else result + self.residual(features[self.reads])


class _LayerNorm(_Step):
    def __init__(self, module: SentenceModule) -> None:
        super().__init__(module)
        self.norm = nn.LayerNorm(module.settings["dimension"])

    def forward(self, features: dict[str, Any]) -> Tensor:
        result: Tensor = self.norm(features[self.reads])
        return result


class _Normalize(_Step):
    def forward(self, features: dict[str, Any]) -> Tensor:
        return nn.functional.normalize(features[self.reads], dim=-1)


_STEPS: dict[str, type[_Step]] = {
    "Pooling": _Pooling,
    "WeightedLayerPooling": _WeightedLayerPooling,
    "Dense": _Dense,
    "LayerNorm": _LayerNorm,
    "Normalize": _Normalize,
    "Dropout": _Step,
}


@dataclass(frozen=True)
class Embedder:
    """A transformer's place in a model's folder, and the steps that follow it."""

    files: ModelFiles  # that list the modules
    modules: Sequence[SentenceModule]
    steps: Mapping[str, _Step]  # by the prefix of their weights' names

    @property
    def transformer(self) -> SentenceModule:
        return self.modules[0]

    def model_class(self, config: Any) -> Any:
        """Return the auto class that the library loads, whatever class the config names."""
        if type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING:  # which has T5's encoder alone
            return transformers.AutoModelForTextEncoding
        if config.is_encoder_decoder:
            raise InputError(
                f"{self.files.label_of(MODULES)} embeds with a {config.model_type} model, which has an "
                f"encoder and a decoder, and is not supported. {_OWN_WAY}"
            )
        return transformers.AutoModel

    def recipe(self, bare: Recipe) -> Recipe:
        """Return the transformer's recipe with the steps added, which its model gains as submodules."""
        model, options, settings = bare.model, forward_options(bare.model), self.files.fields(SETTINGS)
        for name, step in self.steps.items():
            model.add_module(name, step)
        if prompt := (settings.get("prompts") or {}).get(settings.get("default_prompt_name")):
            note(f"sentence-transformers puts {prompt!r} before each text. Do the same before you tokenize.")

        def call(tensors: Tensors) -> Tensors:
            result = model(**tensors, **options)
            features = {**tensors, _TOKENS: result[ENCODED], _LAYERS: result.get("hidden_states")}
            for step in self.steps.values():
                features[step.writes] = step(features)
            embedding, width = features[EMBEDDING], settings.get("truncate_dim")
            # Clients that pool for themselves take the first output.
            return {ENCODED: result[ENCODED], EMBEDDING: embedding[:, :width] if width else embedding}

        return replace(bare, call=call)


def embedder_in(source: Source) -> Embedder | None:
    """Return None unless modules follow the transformer. An adapter's own list outranks its base's."""
    places = (ModelFiles(each.tree) for each in (source.adapter, source) if each and each.entry is None)
    files = next((each for each in places if each.has(MODULES)), None)
    if files is None or not (modules := embedders_modules(files)):
        return None

    def refusal(cause: str) -> InputError:
        return InputError(f"{files.label_of(MODULES)} cannot be exported: {cause}. {_OWN_WAY}")

    first, *rest = modules
    if unknown := [first] * (first.kind != "Transformer") + [
        each for each in rest if each.kind not in _STEPS
    ]:
        known = ", ".join(_STEPS)
        raise refusal(
            f"it has the module {unknown[0].kind}, where only a Transformer and then {known} can be"
        )
    if not rest and first.settings.get("module_output_name") != EMBEDDING:
        return None  # as a cross-encoder is
    if (kind := files.fields(SETTINGS).get("model_type", "SentenceTransformer")) != "SentenceTransformer":
        raise refusal(f"it is a {kind}, which gives no {EMBEDDING}")
    if first.oddity:
        raise refusal(f"its Transformer {first.oddity}")
    steps, made = {}, {_TOKENS}
    for index, module in enumerate(rest, 1):
        steps[f"{index}_{module.kind}"] = step = _loaded(module, files)
        if step.reads not in made:
            raise refusal(f"its {module.kind} reads {step.reads}, which no module before it gives")
        made.add(step.writes)
    if EMBEDDING not in made:
        raise refusal(f"none of its modules gives {EMBEDDING}")
    return Embedder(files, modules, steps)


def _loaded(module: SentenceModule, listing: ModelFiles) -> _Step:
    files, what = module.files, f"The module {module.path} of {listing.label_of(MODULES)}"
    if module.kind == "Pooling" and not module.settings:
        raise InputError(f"{what} has no {module.config_name}. Copy or download the model's whole folder.")
    with explained(f"{what} cannot be exported", _OWN_WAY):
        step = _STEPS[module.kind](module)
    if step.state_dict():
        if not (name := next(filter(files.has, WEIGHTS), None)):
            raise InputError(f"{what} has no weights. Copy or download the model's whole folder.")
        weights = read_model(files.tree, posixpath.join(files.path, name))
        weights.require_flawless()
        with explained(f"{what} cannot be loaded", "Check that its weights fit its config."):
            step.load_state_dict(load_all(weights.checkpoint, None, to_torch))
    return step.eval()
