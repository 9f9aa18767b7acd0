"""A small language model with its tokenizer, made without a download."""

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = [f"w{index}" for index in range(96)]


def save_language_model(folder, dtype=torch.float32, width=32, **saving):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=64,
        initializer_range=0.1,
        tie_word_embeddings=True,
    )
    model = transformers.LlamaForCausalLM(config).to(dtype)
    model.generation_config.max_new_tokens = 7
    model.save_pretrained(folder, **saving)
    save_tokenizer(folder)
    return folder


def save_tokenizer(folder):
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def save_text(path, count, seed=0):
    """Returns the tokens."""
    tokens = np.random.default_rng(seed).integers(len(WORDS), size=count)
    path.write_text(" ".join(WORDS[token] for token in tokens))
    return torch.tensor(tokens)
