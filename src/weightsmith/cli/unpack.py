from weightsmith.cli.command import command
from weightsmith.cli.options import Archives, Base, Dst


@command()
def unpack(src: Archives, dst: Dst = None, base: Base = None) -> None:
    """Give back the file or folder that was packed."""
