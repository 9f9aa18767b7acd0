"""The modules that torch wraps around a model for training, whose names then get into its checkpoints."""

from collections.abc import Collection

# From torch.compile, FSDP and activation checkpointing, which may wrap any submodule.
INNER_WRAPPERS = ("_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_orig_mod")
# From DataParallel and Lightning Fabric. A model may have its own `module`, so these must lead every name.
OUTER_WRAPPERS = ("module", "_forward_module")


def unwrapped(names: Collection[str]) -> tuple[dict[str, str], list[str]]:
    """Return each name as the plain model has it, and the wrappers that were found."""
    paths = {name: name.split(".")[:-1] for name in names}
    found = [each for each in INNER_WRAPPERS if any(each in path for path in paths.values())]
    paths = {name: [part for part in path if part not in found] for name, path in paths.items()}
    while (firsts := {"".join(path[:1]) for path in paths.values()}) in ({each} for each in OUTER_WRAPPERS):
        found += firsts
        paths = {name: path[1:] for name, path in paths.items()}
    plain = {name: ".".join([*path, name.rpartition(".")[2]]) for name, path in paths.items()}
    return plain, list(dict.fromkeys(found))
