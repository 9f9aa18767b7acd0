from typing import Annotated, Literal

from typer import Option

from weightsmith.cli.command import command
from weightsmith.cli.options import (
    Also,
    Dst,
    Exclude,
    ImageMean,
    ImageSize,
    ImageStd,
    Include,
    Member,
    Sources,
    TrustRemoteCode,
    flag,
    option,
)


@command(
    html=True,
    examples={
        "Losslessly, as my-model.wsz": "my-model/",
        "A training run, each checkpoint against the one most like it": "run/ --out-dir packed/ --auto-base",
        "To 4.5 bits a value": "my-model/ --bits 4.5 -o small.wsz",
    },
)
def pack(
    src: Sources,
    dst: Dst = None,
    base: str | None = option("SRC", "An earlier model to code against. Unpacking will need it."),
    auto_base: bool = flag("Pick each model's base by content, among the archives where it is written."),
    bits: float | None = option("B", "Round the weights so that each value takes at most B bits."),
    optimizer_bits: float | None = option("B", "Round Adam's moments to about B bits each, such as 4.5."),
    scale: float | None = option("S", "Round to round(x * S) / S: 256 means steps of 1/256."),
    budget: str | None = option("kl=X|error=X", "Find the smallest archive within this output error."),
    coder: Annotated[Literal["rans", "exp-golomb"], Option(help="How rounded values are coded.")] = "rans",
    calibration: str | None = option("STATS", "Statistics from `weightsmith calibrate`, for far less loss."),
    inputs: str | None = option("X.npz|DIR", "Held-out samples that measure an ONNX model's --budget."),
    image_size: ImageSize = None,
    image_mean: ImageMean = None,
    image_std: ImageStd = None,
    text: str | None = option("FILE", "Held-out text that measures a transformers model's --budget."),
    trust_remote_code: TrustRemoteCode = False,
    member: Member = None,
    include: Include = None,
    exclude: Exclude = None,
    also: Also = None,
) -> None:
    """Pack a model into a .wsz archive, losslessly, to a size or to a budget."""
