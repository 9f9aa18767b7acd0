from typing import Annotated

from typer import Option

import weightsmith
from weightsmith.cli.options import Json, Member, Quiet, Src, Threads
from weightsmith.cli.running import run


def inspect(
    src: Src,
    stats: Annotated[
        bool, Option("--stats", help="Read the values, and add range, spread, zeros, NaN and infinity.")
    ] = False,
    member: Member = None,
    json: Json = False,
    quiet: Quiet = False,
    threads: Threads = None,
) -> None:
    """Show a checkpoint's tensors, parameters and bytes, and an ONNX model's cost."""
    run(lambda: weightsmith.inspect(src, member=member, stats=stats, threads=threads), json=json, quiet=quiet)
