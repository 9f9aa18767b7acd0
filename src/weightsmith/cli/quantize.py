from typing import Annotated

from typer import Option

from weightsmith.cli.command import command
from weightsmith.cli.options import Also, Dst, Exclude, Include, Member, Sources


@command()
def quantize(
    src: Sources,
    dst: Dst = None,
    scale: Annotated[
        float | None, Option(metavar="S", help="Write round(x * S) / S: 256 means steps of 1/256.")
    ] = None,
    integers: Annotated[
        bool, Option("--integers", help="Write round(x * S) as int32 instead, and record the scale.")
    ] = False,
    precision: Annotated[
        str | None, Option(metavar="int8|int4", help="Write an ONNX model that runs in this precision.")
    ] = None,
    inputs: Annotated[
        str | None, Option(metavar="X.npz", help="Real inputs by name, or a folder of them, to calibrate on.")
    ] = None,
    budget: Annotated[
        str | None,
        Option(metavar="kl=X|error=X", help="Keep as few layers wide as meet this, or exit with 3."),
    ] = None,
    member: Member = None,
    include: Include = None,
    exclude: Exclude = None,
    also: Also = None,
) -> None:
    """Round a model's values to fixed point, or an ONNX model's layers to int8 or int4."""
