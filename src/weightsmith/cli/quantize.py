from typer import Option

from weightsmith.cli.command import command
from weightsmith.cli.options import (
    Adapter,
    Also,
    AnyBase,
    Dst,
    Exclude,
    ImageMean,
    ImageSize,
    ImageStd,
    Include,
    Member,
    Sources,
    TrustRemoteCode,
    flag,
    option,
)


@command(
    html=True,
    examples={
        "A GGUF file for llama.cpp, with no data": "my-model/ --precision q4_k_m -o model.gguf",
        "The same from a GGUF file of floats, of any architecture": "model-f16.gguf -o model.gguf",
        "Three sizes, a model card and a Modelfile": "my-model/ --precision q8_0,q4_k_m,iq3_m -o sizes/",
        "A folder for vLLM, in 4 bits": "my-model/ --format compressed-tensors -o w4a16/",
        "An int8 ONNX model, calibrated on real inputs": "model.onnx --precision int8 --inputs samples.npz",
    },
)
def quantize(
    src: Sources,
    dst: Dst = None,
    scale: float | None = option("S", "Write round(x * S) / S: 256 means steps of 1/256."),
    integers: bool = flag("Write round(x * S) as int32 instead, and record the scale."),
    format: str | None = option("NAME", "gguf, onnx, mlx, or compressed-tensors for vLLM and SGLang."),
    precision: str | None = option(
        "TYPE",
        "For GGUF, a size such as q4_k_m, a type such as iq4_nl, or several with commas."
        " For ONNX, float16, int8 or int4. For "
        "compressed-tensors, w4a16, w8a16, fp8 or nvfp4. For MLX, int2 to int6, or int8.",
    ),
    group_size: int | None = option("32|64|128", "For compressed-tensors and MLX: the weights to a scale."),
    symmetric: bool = flag("For int8 in TensorRT: zero points of 0, placed as its manual advises."),
    npu: bool = flag("With --symmetric: quantise every operator's inputs and outputs, as NPUs need."),
    shape: list[str] | None = option("NAME=1x3x224x224", "Fix the shape of an ONNX input. May be repeated."),
    bits: float | None = option("B", "Choose each matrix's type, for this many bits a weight."),
    size: str | None = option("4.5GB", "For GGUF: the best file that is no larger."),
    fit: str | None = option("16GB", "For GGUF: the best file that runs in this memory, with its cache."),
    context: int | None = option("N", "The tokens that --fit leaves room for. By default, 8192."),
    max_shard_size: str | None = option("SIZE", "For GGUF: split a file into parts of at most this size."),
    text: str | None = option(
        "FILE", "Text or JSONL to calibrate on. A language model writes its own by default."
    ),
    blend: bool | None = Option(
        None,
        "--blend/--no-blend",
        help="Calibrate on the model's own samples as well as on --text. By default, if it can write.",
        show_default=False,
    ),
    device: str | None = option("cpu|cuda", "Where a language model runs."),
    inputs: str | None = option("X.npz|DIR", "Real inputs by name, or a folder of them, to calibrate on."),
    image_size: ImageSize = None,
    image_mean: ImageMean = None,
    image_std: ImageStd = None,
    calibration: str | None = option("STATS", "From `calibrate`: round by these statistics."),
    imatrix: str | None = option("FILE", "For GGUF: round by llama-imatrix's file, and do not calibrate."),
    no_calibration: bool = flag(
        "Round a language model by its weights alone, which needs no extra but loses more."
    ),
    refit: bool | None = Option(
        None,
        "--refit/--no-refit",
        help="For GGUF: have each layer make up for the errors of those before it. By default, under 4 bits.",
        show_default=False,
    ),
    budget: str | None = option(
        "kl=X|top1=X", "Find the smallest result that meets this or error=X, or exit with 3."
    ),
    adapter: Adapter = None,
    any_base: AnyBase = False,
    member: Member = None,
    include: Include = None,
    exclude: Exclude = None,
    also: Also = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Quantise for llama.cpp, vLLM, MLX or onnxruntime, or to fixed-point values."""
