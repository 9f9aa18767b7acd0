from typing import Annotated

from typer import Option

from weightsmith.cli.command import command
from weightsmith.cli.options import Also, Exclude, Include, Sources


@command(html=True)
def survey(
    src: Sources,
    scale: Annotated[list[str], Option(metavar="S,S...", help="The scales to try, such as 256,1e4,1e6.")],
    order: Annotated[int, Option(metavar="K", help="The Exp-Golomb order.")] = 0,
    signed: Annotated[
        str, Option(metavar="FORM", help="How Exp-Golomb writes signs: h264 or sign-bit.")
    ] = "h264",
    csv: Annotated[str | None, Option(metavar="OUT.csv", help="Write the rows to this file too.")] = None,
    include: Include = None,
    exclude: Exclude = None,
    also: Also = None,
) -> None:
    """Count the bits that many files would take in fixed point."""
