"""Tiny language models of each family, and what the real llama.cpp makes of a GGUF file."""

import json
import socket
import subprocess
import time
from contextlib import closing, suppress
from functools import cache
from http.client import HTTPConnection

import gguf
import numpy as np
import torch
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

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
    "qwen3": "qwen2",
    "gemma2": "gemma",
    "gemma3_text": "gemma",
    "gpt2": "gpt-2",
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
        "num_hidden_layers": layers or (6 if family == "gemma3_text" else 2),  # its sixth has no window
        "num_attention_heads": heads,
        "max_position_embeddings": 1024,
    }
    if family == "gpt2":
        config |= {"n_inner": inner}
    else:
        config |= {"intermediate_size": inner, "num_key_value_heads": max(1, heads // 2)}
    if family in ("qwen3", "gemma2", "gemma3_text"):
        config |= {"head_dim": 2 * width // heads}
    if family.startswith("gemma"):
        config |= {"query_pre_attn_scalar": config["head_dim"], "sliding_window": 24}
    if family == "mixtral":
        config |= {"num_local_experts": 4}
    config = transformers.AutoConfig.for_model(family, **(config | settings))
    # Only the eager attention applies Gemma 2's soft cap.
    model = randomised(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"))
    model.to(dtype).save_pretrained(folder)
    return model


def randomised(model):
    """Weights large enough that attention is far from uniform, with no norm or bias left at its default."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in model.parameters():
            noise = torch.randn(weight.shape, generator=generator)
            weight.copy_(weight + 0.2 * noise if weight.ndim == 1 else noise * weight.shape[-1] ** -0.5)
    return model.eval()


def make_tokenizer(kind):
    """A small tokenizer with the rules of a real one, and with tokens added as by a fine-tune."""
    is_sentencepiece = kind in ("sentencepiece", "metaspace", "gemma")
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
    }
    vocabulary, merges = _trained(byte_level=True)
    vocabulary = vocabulary | {"Ġunmerged": len(vocabulary)}  # only ignore_merges reaches it
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=kind in ("llama-bpe", "tekken")))
    tokenizer.normalizer = normalizers.NFC() if kind == "qwen2" else None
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
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    if kind == "metaspace":
        tokenizer.pre_tokenizer = pre.Metaspace(prepend_scheme="first", split=False)
    elif kind == "gemma":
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


def transformers_logits(model, tokens):
    with torch.no_grad():
        return model(input_ids=torch.tensor([tokens])).logits[0].float().numpy()
