"""Which of a model's weights are zeroed."""

from collections import Counter

from weightsmith.core.errors import UsageError
from weightsmith.core.tensor import Role, Tensor
from weightsmith.core.units import plural
from weightsmith.formats.model import Model
from weightsmith.jobs.prune.options import DEFAULT_OPERATORS, Options
from weightsmith.jobs.prune.report import NothingToPruneError
from weightsmith.shrink.roles import input_axes
from weightsmith.shrink.selection import Selection, named_by, select_weights


def choose(model: Model, options: Options) -> Selection:
    """The weights of any lossy job, narrowed to the operators asked for and to what the pattern fits."""
    if options.operators and model.format != "onnx":
        raise UsageError(
            f"--ops names ONNX operators, and {model.label} is a {model.format} file. Use --include instead."
        )
    checkpoint = model.checkpoint
    wide = select_weights(
        checkpoint, model.fixed, include=options.include, exclude=options.exclude, also=options.also
    )
    added = named_by(checkpoint, options.also)
    axes = input_axes(checkpoint) if options.pattern else {}
    chosen, left = [], {}
    for name, tensor in checkpoint.distinct().items():
        reason = wide.left.get(name)
        if reason is None and name not in added:
            reason = _why_protected(tensor, options.operators or DEFAULT_OPERATORS)
        if reason is None and options.pattern:
            reason = _why_unfit(tensor, axes[name], run=options.pattern[1])
        if reason is None:
            chosen.append(name)
        else:
            left[name] = reason
    if not chosen:
        raise NothingToPruneError(model.label, _explain(model, options, left))
    return Selection(chosen, left)


def _why_protected(tensor: Tensor, operators: tuple[str, ...]) -> str | None:
    if tensor.usage.operators and tensor.usage.operators.isdisjoint(operators):
        return f"weight of {' and '.join(sorted(tensor.usage.operators))}"
    # 8-bit floats come with scales of their own, so their magnitudes do not compare with any others.
    return Role.QUANTIZED.value if tensor.dtype.itemsize == 1 else None


def _why_unfit(tensor: Tensor, axis: int | None, run: int) -> str | None:
    if axis is None:
        return "no single input axis"
    return f"input axis not a multiple of {run}" if tensor.shape[axis] % run else None


def _explain(model: Model, options: Options, left: dict[str, str]) -> str:
    if not left:
        return "it holds no tensors."
    kind = f"{' or '.join(options.operators)} weight" if options.operators else "weight"
    reasons = ", ".join(f"{reason} ({count:,})" for reason, count in Counter(left.values()).most_common())
    flags = "--ops or --also" if model.format == "onnx" else "--also"
    return f"no {kind} is chosen. Of {plural(len(left), 'tensor')}: {reasons}. {flags} can choose others."
