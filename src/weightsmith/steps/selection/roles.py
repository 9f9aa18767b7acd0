"""The roles of a whole model's tensors, from all that can be seen: names, neighbours, values and files."""

from weightsmith.core.errors import InputError
from weightsmith.core.roles import role_of
from weightsmith.core.tensor import Role
from weightsmith.formats.configs import CONFIG, QUANTIZATION_KEYS, ModelFiles, objects_in
from weightsmith.formats.model import Model
from weightsmith.sources.folders import is_training_state
from weightsmith.steps.selection.codes import codes_and_scales
from weightsmith.steps.selection.optimizer_state import moments_among
from weightsmith.steps.selection.transforms import is_fixed_transform


def roles_in(model: Model, *, transforms: bool) -> dict[str, Role]:
    """Return each distinct tensor's role. Finding fixed `transforms` reads a few values of each weight."""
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
    """Return whether the config beside the weights says that the model, or any part of it, is quantised."""
    try:
        config = ModelFiles.beside(model).fields(CONFIG)
    except InputError:
        return False  # it is no input of the job, which the tensors' own evidence still guards
    return any(part.get(key) for part in objects_in(config) for key in QUANTIZATION_KEYS)
