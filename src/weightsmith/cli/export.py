from typing import Annotated

from typer import Argument, Option

from weightsmith.cli.command import command
from weightsmith.cli.options import Dst, TrustRemoteCode


@command()
def export(
    src: Annotated[
        list[str],
        Argument(metavar="MODEL", help="A Hub name, a transformers folder or a GroundingDINO .pth."),
    ],
    dst: Dst = None,
    target: Annotated[
        str,
        Option(
            metavar="NAME", help="Whose deformable attention node to write: portable, tensorrt or mmdeploy."
        ),
    ] = "portable",
    opset: Annotated[int, Option(metavar="N", help="The ONNX opset, from 14 to 20.")] = 17,
    shape: Annotated[
        list[str] | None, Option(metavar="NAME=1x3x224x224", help="Fix an input's shape. May be repeated.")
    ] = None,
    simplify: Annotated[bool, Option("--simplify", help="Simplify the graph with onnxslim.")] = False,
    atol: Annotated[float, Option(metavar="X", help="How far an output may be from torch's.")] = 1e-3,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Export a model to ONNX, and check it against torch at several shapes."""
