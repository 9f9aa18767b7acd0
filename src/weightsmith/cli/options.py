"""Arguments and options that several commands share."""

from typing import Annotated, Any

from typer import Argument, Option

Sources = Annotated[
    list[str],
    Argument(metavar="SRC", help="Weight files, archives, folders, CSV lists, URLs or hf://owner/repo."),
]
Archives = Annotated[
    list[str], Argument(metavar="ARCHIVE", help=".wsz archives, or folders or CSV lists of them.")
]
Dst = Annotated[
    str | None,
    Option(
        "--output",
        "-o",
        metavar="DST",
        help="Where to write, or - for stdout. By default, beside the source.",
    ),
]
Member = Annotated[str | None, Option(metavar="PATH", help="Which checkpoint of a folder or archive to use.")]
Base = Annotated[
    str | None,
    Option(metavar="SRC", help="The model that the archive was packed against, if it has moved since."),
]
Adapter = Annotated[str | None, Option(metavar="LORA", help="A PEFT adapter to merge into the model first.")]
AnyBase = Annotated[
    bool, Option("--any-base", help="Merge the adapter even if it names another Hub model as its base.")
]
Include = Annotated[
    list[str] | None, Option(metavar="PATTERN", help="Act only on tensors that match. May be repeated.")
]
Exclude = Annotated[
    list[str] | None, Option(metavar="PATTERN", help="Do not act on tensors that match. May be repeated.")
]
Also = Annotated[
    list[str] | None,
    Option(
        metavar="PATTERN", help="Act on these too, though they are protected by default. May be repeated."
    ),
]
ImageSize = Annotated[
    str | None, Option(metavar="HxW", help="For a folder of images as --inputs: scale and crop them to this.")
]
ImageMean = Annotated[
    str | None, Option(metavar="R,G,B", help="Take this from their values, which run from 0 to 1.")
]
ImageStd = Annotated[str | None, Option(metavar="R,G,B", help="Then divide them by this.")]
TrustRemoteCode = Annotated[
    bool, Option("--trust-remote-code", help="Run the Python code that comes with a transformers model.")
]
Force = Annotated[bool, Option("--force", help="Replace an output that exists.")]
Json = Annotated[bool, Option("--json", help="Print the report as JSON, alone on stdout.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Print only errors.")]
Threads = Annotated[
    int | None, Option(metavar="N", min=1, help="Threads to use. By default one a core, up to 8.")
]
OutDir = Annotated[
    str | None,
    Option(metavar="DIR", help="Write one output for each model found, in a mirrored tree. Resumes a run."),
]
Jobs = Annotated[int | None, Option(metavar="N", min=1, help="Work on N models at once, in local processes.")]
Cluster = Annotated[
    str | None,
    Option(metavar="ADDRESS", help="Work on the Dask cluster with this scheduler, tcp://HOST:PORT."),
]
Html = Annotated[str | None, Option(metavar="PAGE", help="Write the report as an offline page too.")]


def option(metavar: str, help: str, default: object = None) -> Any:
    """Return the default of a parameter that is one command's own option."""
    return Option(default, metavar=metavar, help=help)


def flag(help: str) -> Any:
    """Return the default of a switch, which `command` names after its parameter."""
    return Option(False, help=help)
