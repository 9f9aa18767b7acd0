"""Arguments and options that several commands share."""

from typing import Annotated

from typer import Argument, Option

Src = Annotated[
    str, Argument(metavar="SRC", help="A weight file, shard index, model folder, archive or hf://owner/repo.")
]
Dst = Annotated[
    str | None, Option("--output", "-o", metavar="DST", help="Where to write. By default, beside the source.")
]
Member = Annotated[str | None, Option(metavar="PATH", help="Which checkpoint of a folder or archive to use.")]
Base = Annotated[
    str | None,
    Option(metavar="SRC", help="The model that the archive was packed against, if it has moved since."),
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
Force = Annotated[bool, Option("--force", help="Replace an output that exists.")]
Json = Annotated[bool, Option("--json", help="Print the report as JSON, alone on stdout.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Print only errors.")]
Threads = Annotated[
    int | None, Option(metavar="N", min=1, help="Threads to use. By default one a core, up to 8.")
]
Archive = Annotated[str, Argument(metavar="ARCHIVE", help="A .wsz archive.")]
