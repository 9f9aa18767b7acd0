from typing import Annotated

from typer import Option

from weightsmith.cli.command import command
from weightsmith.cli.options import Base, Member, Sources


@command(html=True)
def inspect(
    src: Sources,
    stats: Annotated[
        bool, Option("--stats", help="Read the values, and add range, spread, zeros, NaN and infinity.")
    ] = False,
    shape: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=1x3x224x224", help="Count an ONNX model's cost for this input. May be repeated."
        ),
    ] = None,
    base: Base = None,
    member: Member = None,
) -> None:
    """Show a checkpoint's tensors, parameters and bytes, and an ONNX model's cost."""
