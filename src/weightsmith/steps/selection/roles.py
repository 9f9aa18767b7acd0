"""The roles of a whole model's tensors, from all that can be seen: names, neighbours, values and files."""

import json
import posixpath

from weightsmith.core.errors import InputError
from weightsmith.core.limits import MAX_HEADER_BYTES
from weightsmith.core.roles import role_of
from weightsmith.core.tensor import Role
from weightsmith.formats.configs import QUANTIZATION_KEYS
from weightsmith.formats.model import Model
from weightsmith.sources.folders import is_training_state
from weightsmith.sources.pretrained import CONFIG
from weightsmith.steps.selection.codes import codes_and_scales
from weightsmith.steps.selection.optimizer_state import moments_among
from weightsmith.steps.selection.transforms import is_fixed_transform


def roles_in(model: Model, *, transforms: bool) -> dict[str, Role]:
    """The role of each distinct tensor. To find fixed `transforms`, a few values of each weight are read."""
    checkpoint = model.checkpoint
    roles = {name: role_of(name, tensor) for name, tensor in checkpoint.items()}
    stored = {name: model.as_stored(name, tensor) for name, tensor in checkpoint.distinct().items()}

    def overrule(names: set[str], role: Role) -> None:
        firsts = (checkpoint.aliases.get(name, name) for name in names)
        roles.update({name: role for name in firsts if checkpoint[name].usage.role is None})

    if not model.format.has_graph:  # whose operators have said what each tensor is for
        if is_training_state(model.path):
            overrule(set(stored), Role.OPTIMIZER)
        else:
            overrule(moments_among(stored, roles), Role.OPTIMIZER)
        every = {name: stored[checkpoint.aliases.get(name, name)] for name in checkpoint}
        found = codes_and_scales(every, roles, _declares_quantization(model))
        overrule({name for name in found if roles[name] is not Role.OPTIMIZER}, Role.QUANTIZED)
    for name, tensor in stored.items():
        if transforms and roles[name] is Role.WEIGHT and is_fixed_transform(tensor):
            roles[name] = Role.CONSTANT
    return {name: roles[name] for name in stored}


def _declares_quantization(model: Model) -> bool:
    """Whether the configuration beside the weights says so, for the model or for any part of it."""
    path = posixpath.join(posixpath.dirname(model.path), CONFIG)
    declared = False

    def look(fields: dict[str, object]) -> dict[str, object]:
        nonlocal declared
        declared |= any(fields.get(key) for key in QUANTIZATION_KEYS)
        return fields

    try:
        if model.tree.has(path) and (blob := model.tree.blob(path)).size <= MAX_HEADER_BYTES:
            json.loads(blob.read(0, blob.size), object_hook=look)
    except (InputError, ValueError, RecursionError):
        return False  # it is no input of the job, which the tensors' own evidence still guards
    return declared
