"""A transformers tokenizer as GGUF metadata."""
