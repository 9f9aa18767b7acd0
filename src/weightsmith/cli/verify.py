from typing import Annotated

from typer import Option

import weightsmith
from weightsmith.cli.options import Archive, Base, Json, Quiet, Threads
from weightsmith.cli.running import run


def verify(
    src: Archive,
    base: Base = None,
    against: Annotated[
        str | None,
        Option(metavar="SRC", help="The original. Exit with 3 unless every byte of it would come back."),
    ] = None,
    json: Json = False,
    quiet: Quiet = False,
    threads: Threads = None,
) -> None:
    """Decode all of an archive and check it."""
    run(lambda: weightsmith.verify(src, base=base, against=against, threads=threads), json=json, quiet=quiet)
