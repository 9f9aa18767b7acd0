from typing import Annotated

from typer import Argument

from weightsmith.cli.command import command
from weightsmith.cli.options import option


@command(
    alone="remove",
    examples={
        "Drop one checkpoint from a chain": "packed/checkpoint-500.wsz",
    },
)
def remove(
    src: Annotated[list[str], Argument(metavar="ARCHIVE", help="The .wsz archives to delete.")],
    store: str | None = option(
        "DIR", "Where to look for dependants. One that is not there counts as deleted."
    ),
) -> None:
    """Delete an archive, after coding those that depend on it against another base."""
