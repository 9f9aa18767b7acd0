from typing import Annotated

from typer import Argument, Option

from weightsmith.cli.command import command
from weightsmith.cli.options import (
    Adapter,
    AnyBase,
    Dst,
    ImageMean,
    ImageSize,
    ImageStd,
    Member,
    TrustRemoteCode,
    option,
)


@command(
    examples={
        "A language model, on text that it writes itself": "my-model/ -o model.stats",
        "An ONNX model, on real inputs": "model.onnx --inputs samples.npz -o model.stats",
    },
)
def calibrate(
    src: Annotated[
        list[str], Argument(metavar="MODEL", help="A transformers folder, a GGUF file or an ONNX model.")
    ],
    dst: Dst = None,
    inputs: str | None = option("X.npz|DIR", "Samples to run an ONNX model on."),
    image_size: ImageSize = None,
    image_mean: ImageMean = None,
    image_std: ImageStd = None,
    text: str | None = option("FILE", "Text or JSONL to run on. By default a language model writes its own."),
    tokens: int | None = option("N", "How many tokens to use. By default, from the width of the layers."),
    blend: Annotated[
        bool | None,
        Option(
            "--blend/--no-blend",
            help="Add as much of the model's own text to --text. By default, if the model can write.",
        ),
    ] = None,
    device: str | None = option("cpu|cuda", "Where a language model runs."),
    adapter: Adapter = None,
    any_base: AnyBase = False,
    member: Member = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Gather the statistics that let pack, prune and quantize do far less damage."""
