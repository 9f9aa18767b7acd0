from typing import TYPE_CHECKING, Annotated, Any

from typer import BadParameter, Exit, Option

from weightsmith.cli.command import command, run_verb
from weightsmith.cli.options import Base, Exclude, Include, Member, Sources

if TYPE_CHECKING:
    from weightsmith.core.report import Report


def _print_preset(name: str | None) -> None:
    if name is not None:
        from weightsmith.jobs.convert.rules import preset_names, preset_text

        if name not in preset_names():
            raise BadParameter(f"choose one of {', '.join(preset_names())}.")
        print(preset_text(name), end="")
        raise Exit


def _run(verb: str, *, show_rules: None, **arguments: Any) -> "Report":
    """--show-rules is no option of the job: given, it has ended the command before this."""
    return run_verb(verb, **arguments)


@command(job=_run)
def convert(
    src: Sources,
    dst: Annotated[
        str | None,
        Option("--output", "-o", metavar="DST", help="A .safetensors, .pt, .npz or .wsz file, or a folder."),
    ] = None,
    base: Base = None,
    member: Member = None,
    key: Annotated[
        str | None, Option(metavar="PATH", help="Take only what lies under this key, such as state_dict.")
    ] = None,
    include: Include = None,
    exclude: Exclude = None,
    strip: Annotated[
        list[str] | None,
        Option(metavar="PREFIX", help="Remove this from the start of names. May be repeated."),
    ] = None,
    keep_wrappers: Annotated[
        bool, Option("--keep-wrappers", help="Keep module., _orig_mod. and the like, which go by default.")
    ] = False,
    fold_masks: Annotated[
        bool, Option("--fold-masks", help="Multiply each weight_orig by its weight_mask, giving weight.")
    ] = False,
    rename: Annotated[
        str | None, Option(metavar="PRESET|RULES.toml", help="Rename by rules. Presets: cpm9g, cpm9g-hf.")
    ] = None,
    show_rules: Annotated[
        str | None,
        Option(
            metavar="PRESET", callback=_print_preset, is_eager=True, help="Print a preset's rules, to copy."
        ),
    ] = None,
    dtype: Annotated[
        str | None,
        Option(metavar="TYPE", help="Cast floating-point tensors, such as to float16 or bfloat16."),
    ] = None,
    format: Annotated[
        str | None,
        Option(metavar="NAME", help="safetensors, pytorch, npz or cpm. By default, as DST's suffix."),
    ] = None,
    max_shard_size: Annotated[
        str | None, Option(metavar="SIZE", help="Write safetensors shards of at most this size, such as 5GB.")
    ] = None,
) -> None:
    """Write a checkpoint in another format, with other names or another dtype."""
