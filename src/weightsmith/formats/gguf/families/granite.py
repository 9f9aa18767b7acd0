"""Granite: Llama with four multipliers."""

from gguf import GGUFWriter

from weightsmith.formats.gguf.families.llama import Llama


class Granite(Llama):
    architecture = "granite"

    def add_metadata(self, writer: GGUFWriter) -> None:
        super().add_metadata(writer)
        writer.add_attention_scale(self.config.number("attention_multiplier", 1))
        writer.add_embedding_scale(self.config.number("embedding_multiplier", 1))
        writer.add_residual_scale(self.config.number("residual_multiplier", 1))
        writer.add_logit_scale(self.config.number("logits_scaling", 1))
