from typing import Annotated

from typer import Option

from weightsmith.cli.command import command
from weightsmith.cli.options import Archives, Base


@command()
def verify(
    src: Archives,
    base: Base = None,
    against: Annotated[
        str | None,
        Option(
            metavar="SRC",
            help="The original, or a folder of them. Exit with 3 unless every byte would come back.",
        ),
    ] = None,
) -> None:
    """Decode all of an archive and check it."""
