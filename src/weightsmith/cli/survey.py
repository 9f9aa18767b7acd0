from typing import Annotated

from typer import Argument, Option

import weightsmith
from weightsmith.cli.options import Also, Exclude, Force, Include, Json, Quiet, Threads
from weightsmith.cli.running import run


def survey(
    src: Annotated[
        list[str], Argument(metavar="SRC...", help="Weight files, folders, or CSV lists with a name column.")
    ],
    scale: Annotated[list[str], Option(metavar="S,S...", help="The scales to try, such as 256,1e4,1e6.")],
    order: Annotated[int, Option(metavar="K", help="The Exp-Golomb order.")] = 0,
    signed: Annotated[
        str, Option(metavar="FORM", help="How Exp-Golomb writes signs: h264 or sign-bit.")
    ] = "h264",
    csv: Annotated[str | None, Option(metavar="OUT.csv", help="Write the rows to this file too.")] = None,
    include: Include = None,
    exclude: Exclude = None,
    also: Also = None,
    force: Force = False,
    json: Json = False,
    quiet: Quiet = False,
    threads: Threads = None,
) -> None:
    """Count the bits that many files would take in fixed point."""
    run(
        lambda: weightsmith.survey(
            src,
            scale=scale,
            order=order,
            signed=signed,
            csv=csv,
            include=include,
            exclude=exclude,
            also=also,
            force=force,
            threads=threads,
        ),
        json=json,
        quiet=quiet,
    )
