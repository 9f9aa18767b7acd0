"""The `weightsmith` command."""

import sys
from importlib import import_module
from typing import Annotated

import typer

from weightsmith.cli.console import abandon_stdout, prepare_streams
from weightsmith.core.signals import unwind_on_sigterm

# Each is a module of this package with a function of the same name.
VERBS = (
    "pack",
    "unpack",
    "verify",
    "list",
    "remove",
    "inspect",
    "convert",
    "compare",
    "quantize",
    "survey",
    "prune",
    "calibrate",
    "export",
)

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Rich's help takes longer to import than all the rest
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for verb in VERBS:
    command = getattr(import_module(f"weightsmith.cli.{verb}"), verb)
    # Without short_help, the list of commands cuts the description short.
    app.command(short_help=command.__doc__, epilog=command.epilog)(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print("weightsmith", version("weightsmith"), flush=True)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Take a trained model from a checkpoint to something small, and see what each step cost.

    Exit status: 0 done, 1 bad input or failed job, 2 wrong usage, 3 a check was not met or the result is
    unusable.
    """


def main() -> None:
    prepare_streams()
    unwind_on_sigterm()
    try:
        app(prog_name="weightsmith")
    except OSError as error:  # jobs explain their own, so this is from printing the help or the version
        abandon_stdout()
        sys.exit(f"Error: stdout cannot be written: {error.strerror}.")
