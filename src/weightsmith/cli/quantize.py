from typing import Annotated

from typer import Option

import weightsmith
from weightsmith.cli.options import Also, Dst, Exclude, Force, Include, Json, Member, Quiet, Src, Threads
from weightsmith.cli.running import run


def quantize(
    src: Src,
    dst: Dst = None,
    scale: Annotated[
        float | None, Option(metavar="S", help="Write round(x * S) / S: 256 means steps of 1/256.")
    ] = None,
    integers: Annotated[
        bool, Option("--integers", help="Write round(x * S) as int32 instead, and record the scale.")
    ] = False,
    member: Member = None,
    include: Include = None,
    exclude: Exclude = None,
    also: Also = None,
    force: Force = False,
    json: Json = False,
    quiet: Quiet = False,
    threads: Threads = None,
) -> None:
    """Round a model's values to fixed point, in its own format."""
    run(
        lambda: weightsmith.quantize(
            src,
            dst,
            scale=scale,
            integers=integers,
            member=member,
            include=include,
            exclude=exclude,
            also=also,
            force=force,
            threads=threads,
        ),
        json=json,
        quiet=quiet,
    )
