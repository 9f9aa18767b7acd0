from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, BadParameter, Option

from weightsmith.cli.command import command, run_verb
from weightsmith.cli.options import (
    Also,
    Dst,
    Exclude,
    ImageMean,
    ImageSize,
    ImageStd,
    Include,
    Member,
    flag,
    option,
)

if TYPE_CHECKING:
    from weightsmith.core.report import Report


def _run(
    verb: str,
    *,
    src: list[str] | None,
    target_dir: str | None,
    pruned_saved_dir: str | None,
    percent: float | None,
    **flags: Any,
) -> "Report":
    if percent is not None:
        if flags["sparsity"] is not None:
            raise BadParameter("--percent is another name for --sparsity. Give one.")
        flags["sparsity"] = percent
    if target_dir is not None:
        from weightsmith.batch.target_dir import prune_folder  # late, so that --help is quick

        replaced = [flags.pop(key) for key in ("dst", "out_dir", "member", "jobs", "cluster")]
        if src or any(value is not None for value in replaced):
            raise BadParameter(
                "--target_dir takes the place of SRC, -o, --out-dir, --member, --jobs and --cluster."
            )
        if flags["calibration"] is not None:
            raise BadParameter("statistics belong to one model, so --calibration needs SRC.")
        return prune_folder(target_dir, pruned_saved_dir, **flags)
    if pruned_saved_dir is not None:
        raise BadParameter("--pruned_saved_dir goes with --target_dir. For one model, use -o.")
    if not src:
        raise BadParameter("give a model as SRC, or a folder of ONNX models with --target_dir.")
    return run_verb(verb, src=src, **flags)


@command(
    html=True,
    job=_run,
    examples={
        "Zero the smallest 30% of the weights": "model.safetensors --sparsity 0.3",
        "Remove channels, chosen on real inputs": "model.onnx --channels --sparsity 0.2 --inputs x.npz",
    },
)
def prune(
    src: Annotated[
        list[str] | None,
        Argument(metavar="SRC", help="Weight files, archives, folders, CSV lists, URLs or hf://owner/repo."),
    ] = None,
    dst: Dst = None,
    sparsity: float | None = option("F", "The share to prune, as a fraction such as 0.3."),
    scope: str = option("global|tensor", "One threshold for the model, or one for each tensor.", "global"),
    pattern: str | None = option("N:M", "Keep the N largest of each M along the input axis."),
    channels: bool = flag("Remove whole channels, making an ONNX model smaller and faster."),
    calibration: str | None = option(
        "STATS", "From `calibrate`: choose by effect on the output, and refit the rest."
    ),
    no_calibration: bool = flag("Choose channels by the weights alone, for a model to be trained again."),
    inputs: str | None = option(
        "X.npz|DIR", "Samples for an ONNX model: calibrate on most, evaluate on the rest."
    ),
    image_size: ImageSize = None,
    image_mean: ImageMean = None,
    image_std: ImageStd = None,
    budget: str | None = option(
        "kl=X|top1=X", "Prune as much as keeps to this or to error=X, or exit with 3."
    ),
    ops: list[str] | None = option(
        "OP,OP", "ONNX operators to prune. By default Conv,ConvTranspose,Gemm,MatMul."
    ),
    include: Include = None,
    exclude: Exclude = None,
    also: Also = None,
    member: Member = None,
    target_dir: Annotated[
        str | None,
        Option("--target_dir", metavar="DIR", help="Prune the Conv weights of every ONNX model under DIR."),
    ] = None,
    pruned_saved_dir: Annotated[
        str | None,
        Option("--pruned_saved_dir", metavar="DIR", help="With --target_dir: write NAME_pruned.onnx here."),
    ] = None,
    percent: float | None = option("F", "As --sparsity: a fraction. With --target_dir, 0.05 by default."),
) -> None:
    """Zero a model's smallest weights, or remove whole channels from an ONNX model."""
