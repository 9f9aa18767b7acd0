"""The time to round a float GGUF file to one type throughout, beside llama-quantize, on one thread.

    python benchmarks/gguf_rounding.py model-f16.gguf model.stats imatrix.gguf IQ2_S IQ3_S

Both are given their statistics, and neither runs the model. Both leave the embedding in floats, since
llama-quantize has no importance matrix for it.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from measuring import print_table, run_measured

# With no engine to run the result in, `quantize` only rounds, checks the weights and writes.
OURS = "import sys; sys.modules.update(llama_cpp=None); from weightsmith.cli.app import main; main()"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("model", "statistics", "imatrix"):
        parser.add_argument(name, type=Path)
    parser.add_argument("types", nargs="+")
    args, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "rounded.gguf")
        for type in args.types:
            # To llama-quantize, IQ2_S names a mix that is mostly IQ2_XS.
            pure = "--imatrix", args.imatrix, "--pure", "--token-embedding-type", "F16"
            peer = "llama-quantize", *pure, args.model, output, "IQ2_M" if type == "IQ2_S" else type, "1"
            options = "--precision", type, "--calibration", args.statistics, "--threads", "1", "--force"
            ours = sys.executable, "-c", OURS, "quantize", args.model, "-o", output, *options
            commands = peer, (*ours, "--no-refit", "--exclude", "token_embd.weight")
            rows.append([type, *(f"{run_measured(each, quiet=True)[0]:.0f}" for each in commands)])
    print_table(["type", "llama-quantize, s", "Weightsmith, s"], rows)


if __name__ == "__main__":
    main()
