from typing import Annotated

from typer import Argument, Option

from weightsmith.cli.command import command
from weightsmith.cli.options import Base, Exclude, Include, Member, TrustRemoteCode


@command(html=True)
def compare(
    a: Annotated[str, Argument(metavar="A", help="The reference: any source, in any format.")],
    src: Annotated[list[str], Argument(metavar="B", help="Each source to compare with it.")],
    atol: Annotated[
        float | None,
        Option(metavar="X", help="Exit with status 3 if an error passes this, or B lacks a tensor of A."),
    ] = None,
    inputs: Annotated[
        str | None,
        Option(metavar="X.npz", help="Run two ONNX models on these samples. --atol then checks the outputs."),
    ] = None,
    text: Annotated[
        str | None, Option(metavar="FILE", help="Run two transformers models on this text.")
    ] = None,
    budget: Annotated[
        str | None,
        Option(metavar="kl=X|error=X", help="Exit with status 3 if the outputs drift further than this."),
    ] = None,
    trust_remote_code: TrustRemoteCode = False,
    include: Include = None,
    exclude: Exclude = None,
    base: Base = None,
    member: Member = None,
    member_b: Annotated[
        str | None, Option(metavar="PATH", help="Which checkpoint of B to use, if not the same as of A.")
    ] = None,
) -> None:
    """Show how two checkpoints differ in names, values and outputs."""
