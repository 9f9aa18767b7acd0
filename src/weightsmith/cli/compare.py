from typing import Annotated

from typer import Argument

from weightsmith.cli.command import command
from weightsmith.cli.options import (
    AnyBase,
    Base,
    Exclude,
    ImageMean,
    ImageSize,
    ImageStd,
    Include,
    Member,
    TrustRemoteCode,
    option,
)


@command(
    html=True,
    examples={
        "Check that two files hold the same values": "model.pt model.safetensors --atol 0",
        "How far a language model's predictions moved": "model/ small.wsz --text held-out.txt",
        "Rank GGUF files by what they lose in llama.cpp": "model-f16.gguf ours.gguf theirs.gguf",
    },
)
def compare(
    a: Annotated[str, Argument(metavar="A", help="The reference: any source, in any format.")],
    src: Annotated[list[str], Argument(metavar="B", help="Each source to compare with it.")],
    atol: float | None = option("X", "Exit with status 3 if an error passes this, or B lacks a tensor of A."),
    inputs: str | None = option(
        "X.npz|DIR", "Run two ONNX models on these samples. --atol then checks the outputs."
    ),
    image_size: ImageSize = None,
    image_mean: ImageMean = None,
    image_std: ImageStd = None,
    text: str | None = option(
        "FILE", "Run two language models on this text: both transformers, GGUF or ONNX."
    ),
    budget: str | None = option(
        "kl=X|top1=X", "Exit with status 3 if the loss is larger than this, or than error=X."
    ),
    device: str | None = option("cpu|cuda", "Where language models run."),
    trust_remote_code: TrustRemoteCode = False,
    include: Include = None,
    exclude: Exclude = None,
    adapter: str | None = option("LORA", "A PEFT adapter to add to A, with no rounding."),
    any_base: AnyBase = False,
    base: Base = None,
    member: Member = None,
    member_b: str | None = option("PATH", "Which checkpoint of B to use, if not the same as of A."),
) -> None:
    """Show how two checkpoints differ in names, values and outputs."""
