from typing import TYPE_CHECKING, Annotated, Any

from typer import BadParameter, Exit, Option

from weightsmith.cli.command import command, run_verb
from weightsmith.cli.options import Adapter, AnyBase, Base, Exclude, Include, Member, Sources, flag, option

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
    """Run the job without --show-rules, which if given has ended the command before this."""
    return run_verb(verb, **arguments)


@command(
    job=_run,
    examples={
        "A PyTorch checkpoint's weights, as safetensors": "last.ckpt --key state_dict -o model.safetensors",
        "Merge a LoRA": "base/ --adapter my-lora/ -o merged/",
        "A LoRA by itself, for llama.cpp": "my-lora/ -o lora.gguf",
        "Join a distributed checkpoint": "checkpoint-900/ --key model -o model/",
    },
)
def convert(
    src: Sources,
    dst: Annotated[
        str | None,
        Option(
            "--output",
            "-o",
            metavar="DST",
            help="A .safetensors, .pt, .npz, .gguf or .wsz file, or a folder.",
        ),
    ] = None,
    base: Base = None,
    member: Member = None,
    dequantize: bool = flag(
        "Rebuild floats from bitsandbytes, GPTQ, AWQ, AutoRound, FP8, MLX or compressed-tensors."
    ),
    adapter: Adapter = None,
    any_base: AnyBase = False,
    key: str | None = option("PATH", "Take only what lies under this key, such as state_dict."),
    include: Include = None,
    exclude: Exclude = None,
    strip: list[str] | None = option("PREFIX", "Remove this from the start of names. May be repeated."),
    keep_wrappers: bool = flag("Keep module., _orig_mod. and the like, which go by default."),
    fold_masks: bool = flag("Multiply each weight_orig by its weight_mask, giving weight."),
    rename: str | None = option("PRESET|RULES.toml", "Rename by rules. Presets: cpm9g, cpm9g-hf."),
    show_rules: Annotated[
        str | None,
        Option(
            metavar="PRESET", callback=_print_preset, is_eager=True, help="Print a preset's rules, to copy."
        ),
    ] = None,
    dtype: str | None = option("TYPE", "Cast floating-point tensors, such as to float16 or bfloat16."),
    format: str | None = option(
        "NAME", "safetensors, pytorch, npz, gguf or cpm. By default, as DST's suffix."
    ),
    max_shard_size: str | None = option(
        "SIZE", "Write safetensors or GGUF shards of at most this size, such as 5GB."
    ),
) -> None:
    """Write a checkpoint in another format, with other names or another dtype."""
