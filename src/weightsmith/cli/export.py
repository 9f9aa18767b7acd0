"""weightsmith export"""

from typing import Annotated

from typer import Argument, Option

import weightsmith
from weightsmith.cli.options import Dst, Force, Json, Quiet, Threads
from weightsmith.cli.running import run


def export(
    model: Annotated[
        str, Argument(metavar="MODEL", help="A Hub name, a transformers folder or a GroundingDINO .pth.")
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
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Run the Python code that comes with the model.")
    ] = False,
    force: Force = False,
    json: Json = False,
    quiet: Quiet = False,
    threads: Threads = None,
) -> None:
    """Export a model to ONNX, and check it against torch at several shapes."""
    run(
        lambda: weightsmith.export(
            model,
            dst,
            target=target,
            opset=opset,
            shape=shape,
            simplify=simplify,
            atol=atol,
            trust_remote_code=trust_remote_code,
            force=force,
            threads=threads,
        ),
        json=json,
        quiet=quiet,
    )
