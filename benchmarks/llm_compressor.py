"""llm-compressor's side of `folders.py`, which runs this in an environment of its own.

python benchmarks/llm_compressor.py MODEL calibration.txt SCHEME nearest|gptq|awq GROUP_SIZE OUTPUT
"""

import sys
from pathlib import Path

import torch
import transformers
from compressed_tensors.quantization import preset_name_to_scheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform.awq import AWQMapping, AWQModifier

WINDOW, WINDOWS = 512, 16
PRESETS = {"w4a16": "W4A16", "fp8": "FP8_DYNAMIC", "nvfp4": "NVFP4A16"}
# Its own table lacks Granite 4, whose MLP has other names.
GRANITE = [
    AWQMapping("re:.*input_layernorm$", ["re:.*q_proj$", "re:.*k_proj$", "re:.*v_proj$"]),
    AWQMapping("re:.*post_attention_layernorm$", ["re:.*input_linear$"]),
    AWQMapping("re:.*input_linear$", ["re:.*output_linear$"]),
]


def main(folder: str, text: str, precision: str, method: str, group_size: str, output: str) -> None:
    torch.set_num_threads(1)
    torch.Tensor.pin_memory = lambda self: self  # its AWQ asks for this, which fails without a GPU
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    stored = model.dtype
    model.float()  # most processors emulate bfloat16, many times more slowly
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = torch.tensor(tokenizer(Path(text).read_text(), verbose=False).input_ids)
    windows = ids.unfold(0, WINDOW, (len(ids) - WINDOW) // WINDOWS)[:WINDOWS]
    data = Dataset.from_dict({"input_ids": windows, "attention_mask": torch.ones_like(windows)})
    scheme = preset_name_to_scheme(PRESETS[precision], ["Linear"])
    if precision == "w4a16":
        scheme.weights.group_size = int(group_size)
    rounder = GPTQModifier if method == "gptq" else QuantizationModifier
    recipe = [rounder(config_groups={"all": scheme}, ignore=["lm_head"])]
    if method == "awq":
        recipe.insert(0, AWQModifier(mappings=GRANITE if "granite" in model.config.model_type else None))
    given = {"dataset": data, "max_seq_length": WINDOW, "num_calibration_samples": WINDOWS}
    oneshot(model=model, processor=tokenizer, recipe=recipe, **({} if method == "nearest" else given))
    for name, each in model.named_parameters():
        if each.dtype == torch.float32 and not name.endswith("global_scale"):
            each.data = each.data.to(stored)
    model.save_pretrained(output)
    tokenizer.save_pretrained(output)


if __name__ == "__main__":
    main(*sys.argv[1:])
