import weightsmith
from weightsmith.cli.options import Archive, Base, Dst, Force, Json, Quiet, Threads
from weightsmith.cli.running import run


def unpack(
    src: Archive,
    dst: Dst = None,
    base: Base = None,
    force: Force = False,
    json: Json = False,
    quiet: Quiet = False,
    threads: Threads = None,
) -> None:
    """Give back the file or folder that was packed."""
    run(lambda: weightsmith.unpack(src, dst, base=base, force=force, threads=threads), json=json, quiet=quiet)
