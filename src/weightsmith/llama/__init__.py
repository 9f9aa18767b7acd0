"""The engine for GGUF files: llama.cpp, which runs in a process of its own."""
