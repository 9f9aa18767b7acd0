"""A task's head that an adapter brings. The config must then name its class, and count its labels."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from weightsmith.core.errors import InputError
from weightsmith.core.tensor import Tensor
from weightsmith.formats.adapters.settings import AdapterConfig
from weightsmith.formats.configs import text_setting

_CLASSES = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
_LAST_LAYER = re.compile(r"(classifier(\.out_proj)?|classification_head\.out_proj|score|qa_outputs)\.weight")
_LANGUAGE_HEAD = re.compile(
    r"(^|\.)(lm_head|embed_out|pred_layer|cls)\.|^(proj_out|output_projection|vocab_\w+)\."
)
# These classify a text through a pooler, which PEFT saves only on request.
_POOLED = ("bert", "albert", "deberta", "deberta-v2", "ernie", "fnet", "layoutlm", "megatron-bert", "rembert")
_CLASS_ENDING = re.compile(r"(For[A-Z]\w+|(LMHead)?Model)$")


def is_language_head(name: str) -> bool:
    """Return whether a tensor is in a head that predicts tokens, which a task's head replaces."""
    return _LANGUAGE_HEAD.search(name) is not None


def head_settings(
    saved: Mapping[str, Tensor], config: Mapping[str, Any], settings: AdapterConfig
) -> dict[str, Any]:
    """Return the settings that change, given the tensors that the adapter `saved` whole."""
    labels = next((tensor.shape[0] for name, tensor in saved.items() if _LAST_LAYER.fullmatch(name)), None)
    if labels is None:
        return {}
    altered: dict[str, Any] = {}
    own = "".join(map(str, config.get("architectures") or ()))
    ending = _ending(saved, config, settings)
    trained = settings.trained_class or (own and ending and _CLASS_ENDING.sub("", own) + ending)
    if trained and trained != own:
        altered["architectures"] = [trained]
    if labels != len(config.get("id2label") or range(2)):  # transformers leaves its default out
        altered["id2label"] = {str(index): f"LABEL_{index}" for index in range(labels)}
        altered["label2id"] = {f"LABEL_{index}": index for index in range(labels)}
    return altered


def require_pooler(names: Collection[str], config: Mapping[str, Any], settings: AdapterConfig) -> None:
    """Refuse a classifier that was trained on a pooler of random weights, which no file holds."""
    is_pooled = config.get("model_type") in _POOLED and config["architectures"][0].endswith(
        _CLASSES["SEQ_CLS"]
    )
    if is_pooled and not any("pooler." in name for name in names):
        raise InputError(
            f"The classifier of {settings.label} reads a pooler, which neither it nor the base holds. It was "
            'trained on one of random weights, which are lost. Train with modules_to_save=["pooler"].'
        )


def _ending(saved: Collection[str], config: Mapping[str, Any], settings: AdapterConfig) -> str | None:
    """Return how the name of the trained class ends, by the adapter's task or else by its head."""
    task = settings.fields.get("task_type")
    if task == "SEQ_CLS" and text_setting(config, "vocab_size") is None:
        return "ForImageClassification" if "image_size" in config else None
    if task is None and "score.weight" in saved:
        task = "TOKEN_CLS" if "score.bias" in saved else "SEQ_CLS"
    return _CLASSES.get(str(task))
