from typing import Annotated

from typer import Argument

from weightsmith.cli.command import command
from weightsmith.cli.options import Adapter, AnyBase, Dst, TrustRemoteCode, flag, option


@command(
    examples={
        "One graph": "microsoft/resnet-50 -o resnet.onnx",
        "A folder, with the tokenizer or the preprocessing": "intfloat/e5-small-v2 -o e5/",
        "A folder that generates, with a key-value cache": "openai/whisper-tiny --cache -o whisper/",
    },
)
def export(
    src: Annotated[
        list[str],
        Argument(metavar="MODEL", help="A Hub name, a model's folder or a GroundingDINO .pth."),
    ],
    dst: Dst = None,
    adapter: Adapter = None,
    any_base: AnyBase = False,
    cache: bool = flag("Write a folder that generates, with a key-value cache, in Optimum's layout."),
    target: str = option(
        "NAME",
        "Whose deformable attention node to write: portable, tensorrt, tensorrt-v2 or mmdeploy.",
        "portable",
    ),
    opset: int = option("N", "The ONNX opset, from 14 to 20.", 17),
    shape: list[str] | None = option("NAME=1x3x224x224", "Fix an input's shape. May be repeated."),
    simplify: bool = flag("Simplify the graph with onnxslim."),
    atol: float = option("X", "How far an output may be from torch's.", 1e-3),
    allow_frozen_values: bool = flag("Accept code that branches on its inputs, and keep the traced branch."),
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Export a model to ONNX, and check it against torch at several shapes."""
