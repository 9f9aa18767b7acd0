"""Tiny language models of each family, and what the real llama.cpp makes of a GGUF file."""

import json
import socket
import subprocess
import time
from contextlib import closing, suppress
from copy import deepcopy
from functools import cache
from http.client import HTTPConnection

import gguf
import numpy as np
import torch
import transformers
from llama_cpp import Llama
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX

from tests.storage.fixtures import require_program
from weightsmith.formats.gguf import families

TEXT = (
    "The café's naïve owner didn't sell 1234567 crêpes in 2024, so she'll try   again.\n\n"
    "def area(width, height):\n        return width * height  # in m², 100% SURE/maybe\n"
    "Über 42 Straßen führen nach Köln. 你好, привет, and a smile 🙂 for the HTTPServer.\t(The end.)\n"
)
# One model_type for each family. A family that has no line in TOKENIZERS fails its tests.
FAMILIES = list({family: name for name, family in families.FAMILIES.items()}.values())
TOKENIZERS = {
    "llama": "llama-bpe",
    "mistral": "sentencepiece",
    "mixtral": "sentencepiece",
    "qwen2": "qwen2",
    "ministral3": "tekken",
    "qwen3": "qwen2",
    "qwen3_moe": "qwen2",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35",
    "gemma2": "gemma",
    "gemma3_text": "gemma",
    "gemma4_text": "gemma4",
    "gemma4_unified_text": "gemma4",
    "granite": "gpt-2",
    "granitemoe": "gpt-2",
    "granitemoehybrid": "smaug-bpe",
    "phi3": "sentencepiece",
    "gpt2": "gpt-2",
}
SLIDING, FULL = "sliding_attention", "full_attention"
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_DELTA_NET = {"num_hidden_layers": 4, "partial_rotary_factor": 0.5, "head_dim": 32}
_DELTA_NET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
_DELTA_NET |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
_GEMMA4 = {"layer_types": [SLIDING, FULL], "head_dim": 16, "global_head_dim": 32, "sliding_window": 24}
_GRANITE = {"attention_multiplier": 0.2, "embedding_multiplier": 3.0, "residual_multiplier": 0.5}
_GRANITE |= {"logits_scaling": 0.8}
_MINISTRAL = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 64, "rope_theta": 1e4}
_MINISTRAL |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}
# What a family needs to be tiny, and to differ from its neighbours wherever it can.
_SETTINGS = {
    "mixtral": {"num_local_experts": 4},
    "ministral3": {"head_dim": 24, "rope_parameters": _MINISTRAL},
    "qwen3_moe": _EXPERTS | {"norm_topk_prob": True, "head_dim": 32},
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": _DELTA_NET | _EXPERTS | {"shared_expert_intermediate_size": 64},
    "gemma3_text": {"num_hidden_layers": 6},  # its sixth has no window
    "gemma4_text": _GEMMA4 | {"hidden_size_per_layer_input": 32},
    "gemma4_unified_text": _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "granite": _GRANITE,
    "granitemoe": _GRANITE | {"num_local_experts": 4},
    "granitemoehybrid": _GRANITE
    | {"num_local_experts": 0, "shared_intermediate_size": 128, "mamba_n_heads": 2}
    | {"layer_types": [FULL] * 2, "position_embedding_type": "rope"},
}
_LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
_TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?"
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
_ENDING = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_GPT4O = _TEKKEN.replace(r"]+|[^\r", rf"]+{_ENDING}|[^\r").replace(r"*|\p{N}", rf"*{_ENDING}|\p{{N}}{{1,3}}")


def make_model(
    folder,
    family,
    *,
    width=64,
    inner=96,
    layers=None,
    heads=4,
    tokenizer=None,
    dtype=torch.float32,
    **settings,
):
    """Saves a random model with its tokenizer, and returns it. `settings` go to its config."""
    tokens = make_tokenizer(tokenizer or TOKENIZERS[family])
    tokens.save_pretrained(folder)
    config = {
        "vocab_size": len(tokens) + 3,  # embeddings are often padded
        "bos_token_id": tokens.bos_token_id,
        "eos_token_id": tokens.eos_token_id,
        "pad_token_id": None,
        "hidden_size": width,
        "num_hidden_layers": 2,
        "num_attention_heads": heads,
        "max_position_embeddings": 1024,
    }
    if family == "gpt2":
        config |= {"n_inner": inner}
    else:
        config |= {"intermediate_size": inner, "num_key_value_heads": max(1, heads // 2)}
    if family in ("qwen3", "gemma2", "gemma3_text"):
        config |= {"head_dim": 2 * width // heads}
    if family in ("gemma2", "gemma3_text"):
        config |= {"query_pre_attn_scalar": config["head_dim"], "sliding_window": 24}
    if family == "gemma4_text":
        config |= {"vocab_size_per_layer_input": config["vocab_size"]}
    config |= _SETTINGS.get(family, {}) | ({"num_hidden_layers": layers} if layers else {}) | settings
    config = transformers.AutoConfig.for_model(family, **deepcopy(config))  # a config changes its dicts
    # Only the eager attention applies Gemma 2's soft cap.
    model = randomised(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"))
    model.to(dtype).save_pretrained(folder)
    return model


def with_predictor(folder):
    """Gives a Qwen3.5 of four layers the block that transformers lacks, and returns all its weights."""
    weights, last = load_file(folder / "model.safetensors"), "layers.3."
    weights |= {f"mtp.layers.0.{x.partition(last)[2]}": -weights[x] for x in weights if last in x}
    generator = torch.Generator().manual_seed(1)
    shapes = dict.fromkeys(("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"), (64,)) | {"fc": (64, 128)}
    weights |= {f"mtp.{x}.weight": torch.randn(shape, generator=generator) / 8 for x, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors")
    return weights


def randomised(model):
    """Weights large enough that attention is far from uniform, with no norm or bias left at its default."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in (*model.parameters(), *(x for name, x in model.named_buffers() if "scalar" in name)):
            noise = torch.randn(weight.shape, generator=generator)
            weight.copy_(weight + 0.2 * noise if weight.ndim == 1 else noise * weight.shape[-1] ** -0.5)
        for logs in (each for name, each in model.named_parameters() if name.endswith("A_log")):
            logs.uniform_(-5, -2, generator=generator)  # so that a delta net remembers
    return model.eval()


def make_tokenizer(kind):
    """A small tokenizer with the rules of a real one, and with tokens added as by a fine-tune."""
    is_sentencepiece = kind in ("sentencepiece", "metaspace", "gemma", "gemma4")
    tokenizer = _sentencepiece(kind) if is_sentencepiece else _byte_level(kind)
    tokenizer.add_special_tokens(["<s>", "</s>", "<|turn|>"])
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("<tool>", "naïveté")])
    if is_sentencepiece or kind in ("llama-bpe", "tekken"):
        start = [("<s>", tokenizer.token_to_id("<s>"))]
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=start)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")


def _byte_level(kind):
    def split(regex):
        return [pre.Split(Regex(regex), "isolated"), pre.ByteLevel(add_prefix_space=False, use_regex=False)]

    steps = {
        "gpt-2": [pre.ByteLevel(add_prefix_space=False)],
        "smollm": [pre.Digits(individual_digits=True), pre.ByteLevel(add_prefix_space=False)],
        "llama-bpe": split(_LLAMA3),
        "smaug-bpe": split(_LLAMA3),
        "tekken": split(_TEKKEN),
        "qwen2": split(_LLAMA3.replace("{1,3}", "")),
        "qwen35": split(PRETOKENIZE_REGEX),
        "gpt-4o": split(_GPT4O),
    }
    vocabulary, merges = _trained(byte_level=True)
    vocabulary = vocabulary | {"Ġunmerged": len(vocabulary)}  # only ignore_merges reaches it
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=kind in ("llama-bpe", "tekken")))
    tokenizer.normalizer = normalizers.NFC() if kind.startswith("qwen") else None
    tokenizer.pre_tokenizer = pre.Sequence(steps[kind])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(kind):
    """As transformers converts one: every pair that makes a token is a merge, in the order of the tokens."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    learnt, _ = _trained(byte_level=False)
    vocabulary = {text: id for id, text in enumerate(pieces + sorted(learnt, key=learnt.get))}
    pairs = [(text[:cut], text[cut:]) for text in vocabulary for cut in range(1, len(text))]
    merges = [pair for pair in pairs if all(half in vocabulary for half in pair)]
    if kind == "gemma4":  # no token runs past the end of a line, and not every pair is a merge
        merges = [pair for pair in merges if "\n" not in "".join(pair)][::2]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    if kind == "metaspace":
        tokenizer.pre_tokenizer = pre.Metaspace(prepend_scheme="first", split=False)
    elif kind.startswith("gemma"):
        tokenizer.normalizer = normalizers.Replace(" ", "▁")
        tokenizer.pre_tokenizer = pre.Split(" ", "merged_with_previous")
        tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("▁▁", "\n\n")])
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return tokenizer


@cache
def _trained(*, byte_level):
    """Merges learnt with no splitting cross every boundary, so a wrong pre-tokenizer gives other tokens."""
    tokenizer = Tokenizer(models.BPE())
    if byte_level:
        tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre.ByteLevel.alphabet() if byte_level else []
    trainer = trainers.BpeTrainer(
        vocab_size=len(alphabet) + 200, initial_alphabet=alphabet, max_token_length=5, show_progress=False
    )
    tokenizer.train_from_iterator([TEXT if byte_level else TEXT.replace(" ", "▁")], trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], [tuple(pair) for pair in model["merges"]]


def run(program, *arguments):
    """The standard output of one of llama.cpp's programs."""
    command = [require_program(program, "llama.cpp from conda-forge"), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=120)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
    return done.stdout.decode(errors="replace")


def ask_server(path, route, request=None, options=()):
    """What llama-server answers. The other programs now and then exit before their output is printed."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    program = require_program("llama-server", "llama.cpp from conda-forge")
    command = [program, "-m", path, "--host", "127.0.0.1", "--port", str(port), "-t", "1", "-fit", "off"]
    with subprocess.Popen(
        [*command, "--offline", *options], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        try:
            deadline = time.monotonic() + 120
            while server.poll() is None and time.monotonic() < deadline:
                with closing(HTTPConnection("127.0.0.1", port)) as connection, suppress(ConnectionError):
                    connection.request("POST" if request else "GET", route, request and json.dumps(request))
                    if (response := connection.getresponse()).status != 503:  # it is still loading
                        return json.load(response)
                time.sleep(0.05)
            raise AssertionError(f"llama-server did not serve {path}")
        finally:
            server.kill()


def llama_tokens(path, text):
    prompt = path.with_suffix(".txt")
    prompt.write_bytes(text.encode())
    return json.loads(run("llama-tokenize", "-m", path, "-f", prompt, "--ids", "--no-escape"))


def llama_logits(path, text=TEXT * 3, options=()):
    """The tokens of `text` and up to three more, and llama.cpp's logits after each, with a float32 cache."""
    while len(llama_tokens(path, text)) % 4:  # llama-results reserves no room to pad its arrays
        text += "~"
    results = path.with_suffix(".logits")
    exact = ("-ctk", "f32", "-ctv", "f32", "-fa", "off", *options)
    run("llama-results", "-m", path, "-p", text, "-o", results, "-c", 1024, "-t", 1, "-fit", "off", *exact)
    arrays = {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(results).tensors}
    return arrays["tokens"].tolist(), arrays["logits"].reshape(len(arrays["tokens"]), -1)


def bindings_logits(path, tokens):
    """The same in llama-cpp-python, which holds a later build."""
    exact = {"type_k": 0, "type_v": 0, "flash_attn": False, "logits_all": True}
    with closing(
        Llama(str(path), n_ctx=1024, n_threads=1, n_threads_batch=1, verbose=False, **exact)
    ) as llama:
        llama.eval(tokens)
        return llama.scores[: len(tokens)].copy()


def transformers_logits(model, tokens):
    with torch.no_grad():
        return model(input_ids=torch.tensor([tokens])).logits[0].float().numpy()
