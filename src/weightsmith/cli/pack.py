from typing import Annotated, Literal

from typer import Option

from weightsmith.cli.command import command
from weightsmith.cli.options import Also, Dst, Exclude, Include, Member, Sources, TrustRemoteCode


@command(html=True)
def pack(
    src: Sources,
    dst: Dst = None,
    base: Annotated[
        str | None, Option(metavar="SRC", help="An earlier model to code against. Unpacking will need it.")
    ] = None,
    bits: Annotated[
        float | None, Option(metavar="B", help="Round the weights so that each value takes at most B bits.")
    ] = None,
    scale: Annotated[
        float | None, Option(metavar="S", help="Round to round(x * S) / S: 256 means steps of 1/256.")
    ] = None,
    budget: Annotated[
        str | None,
        Option(metavar="kl=X|error=X", help="Find the smallest archive whose outputs drift no further."),
    ] = None,
    coder: Annotated[Literal["rans", "exp-golomb"], Option(help="How rounded values are coded.")] = "rans",
    calibration: Annotated[
        str | None,
        Option(metavar="STATS", help="Statistics from `weightsmith calibrate`, for far less loss."),
    ] = None,
    inputs: Annotated[
        str | None, Option(metavar="X.npz", help="Held-out samples that measure an ONNX model's --budget.")
    ] = None,
    text: Annotated[
        str | None,
        Option(metavar="FILE", help="Held-out text that measures a transformers model's --budget."),
    ] = None,
    trust_remote_code: TrustRemoteCode = False,
    member: Member = None,
    include: Include = None,
    exclude: Exclude = None,
    also: Also = None,
) -> None:
    """Pack a model into a .wsz archive, losslessly, to a size or to a budget."""
