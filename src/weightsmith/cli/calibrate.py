from typing import Annotated

from typer import Argument, Option

from weightsmith.cli.command import command
from weightsmith.cli.options import Dst, Member, TrustRemoteCode


@command()
def calibrate(
    src: Annotated[
        list[str],
        Argument(metavar="MODEL", help="An ONNX model, a transformers folder or hf://owner/repo."),
    ],
    dst: Dst = None,
    inputs: Annotated[str | None, Option(metavar="X.npz", help="Samples to run an ONNX model on.")] = None,
    text: Annotated[str | None, Option(metavar="FILE", help="Text to run a transformers model on.")] = None,
    tokens: Annotated[
        int | None, Option(metavar="N", help="How many tokens of the text to use. By default 8192.")
    ] = None,
    member: Member = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Gather the statistics that let pack and prune do far less damage."""
