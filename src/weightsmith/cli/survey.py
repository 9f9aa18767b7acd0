from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from weightsmith.cli.command import command
from weightsmith.cli.options import Also, Exclude, Include, Sources, option

if TYPE_CHECKING:
    from weightsmith.core.report import Report


def _run(verb: str, **arguments: Any) -> "Report":
    from weightsmith.batch.survey import run_survey

    return run_survey(verb, **arguments)


@command(
    html=True,
    job=_run,
    examples={
        "Try three scales on every file in a folder": "gradients/ --scale 256,1e4,1e6 --csv bits.csv",
    },
)
def survey(
    src: Sources,
    scale: Annotated[list[str], Option(metavar="S,S...", help="The scales to try, such as 256,1e4,1e6.")],
    order: int = option("K", "The Exp-Golomb order.", 0),
    signed: str = option("FORM", "How Exp-Golomb writes signs: h264 or sign-bit.", "h264"),
    csv: str | None = option("OUT.csv", "Write the rows to this file too."),
    include: Include = None,
    exclude: Exclude = None,
    also: Also = None,
) -> None:
    """Count the bits that many files would take in fixed point."""
