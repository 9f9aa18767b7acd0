from typing import Annotated, Literal

from typer import Option

import weightsmith
from weightsmith.cli.options import Also, Dst, Exclude, Force, Include, Json, Member, Quiet, Src, Threads
from weightsmith.cli.running import run


def pack(
    src: Src,
    dst: Dst = None,
    base: Annotated[
        str | None, Option(metavar="SRC", help="An earlier model to code against. Unpacking will need it.")
    ] = None,
    bits: Annotated[
        float | None, Option(metavar="B", help="Round the weights so that each value takes at most B bits.")
    ] = None,
    scale: Annotated[
        float | None, Option(metavar="S", help="Round to round(x * S) / S: 256 means steps of 1/256.")
    ] = None,
    coder: Annotated[Literal["rans", "exp-golomb"], Option(help="How rounded values are coded.")] = "rans",
    calibration: Annotated[
        str | None,
        Option(metavar="STATS", help="Statistics from `weightsmith calibrate`, for far less loss."),
    ] = None,
    member: Member = None,
    include: Include = None,
    exclude: Exclude = None,
    also: Also = None,
    force: Force = False,
    json: Json = False,
    quiet: Quiet = False,
    threads: Threads = None,
) -> None:
    """Pack a model into a .wsz archive, losslessly or to a size."""
    run(
        lambda: weightsmith.pack(
            src,
            dst,
            base=base,
            bits=bits,
            scale=scale,
            coder=coder,
            calibration=calibration,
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
