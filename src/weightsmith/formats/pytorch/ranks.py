"""Signs in a pickle that it holds one rank's part of a model. Each gives the text for `Model.part`."""

from weightsmith.formats.pytorch.nodes import Global, Node, Object, counts_of, dense_shape, fields_of

_GATHER = (
    "The whole model needs the files of all ranks: load them as they were saved, and save what torch's "
    "get_model_state_dict gives with full_state_dict=True."
)
_ZERO_TO_FP32 = "For the whole model, run the zero_to_fp32.py that DeepSpeed puts in the checkpoint's folder."
_MERGE = "For the whole model, merge the files of all ranks with the tools of the trainer that wrote them."


def sliced_tensor(node: Node) -> str | None:
    """Return the text for a node that is a DTensor or a ShardedTensor, or else None."""
    match node:
        case Object(args=(_, Global(_, "DTensor"), *_)):
            return f"holds one rank's slices of DTensors, not the whole tensors. {_GATHER}"
        case Object(args=(_, Global(_, "ShardedTensor"), *_)) | Object(callee=Global(_, "ShardedTensor")):
            return f"holds one rank's slices of ShardedTensors, not the whole tensors. {_GATHER}"
    return None


def sliced_state(root: Node) -> str | None:
    """Return the text for one rank's checkpoint from DeepSpeed or Megatron, or else None."""
    fields = fields_of(root)
    if "ds_version" in fields or "param_shapes" in fields:
        if "partition_count" in fields_of(fields.get("optimizer_state_dict")):
            return f"holds one rank's flattened share of a DeepSpeed ZeRO checkpoint. {_ZERO_TO_FP32}"
        if _has_placeholders(fields):
            return (
                "is from DeepSpeed ZeRO stage 3, and has empty tensors in place of its weights, which lie "
                f"in every rank's optim_states file. {_ZERO_TO_FP32}"
            )
    megatron = fields_of(fields.get("args"))
    counts = [megatron.get(f"{kind}_model_parallel_size") for kind in ("tensor", "pipeline", "expert")]
    # Megatron's arguments outlive a merge of its ranks, but its version does not.
    counts = [fields.get("mp_world_size"), *(counts if "checkpoint_version" in fields else ())]
    if any(isinstance(count, int) and count > 1 for count in counts):
        return f"holds one rank's part of a model-parallel checkpoint. {_MERGE}"
    return None


def _has_placeholders(fields: dict[str, Node]) -> bool:
    module, groups = fields_of(fields.get("module")), fields.get("param_shapes")
    groups = [*(groups if isinstance(groups, list) else [groups]), fields.get("frozen_param_shapes")]
    shapes = (item for group in groups for item in fields_of(group).items())
    return any(dense_shape(module.get(name)) == (0,) != counts_of(shape) for name, shape in shapes)
