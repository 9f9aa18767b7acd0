"""The text that a language model is run on, in any engine: a file, or its own samples."""
