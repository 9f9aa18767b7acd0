"""Ministral 3: Mistral with queries that grow at each multiple of the length that it was trained on."""

from gguf import GGUFWriter

from weightsmith.formats.gguf.families.mistral import Mistral


class Ministral3(Mistral):
    architecture = "mistral3"
    defaults = Mistral.defaults | {
        "max_position_embeddings": 262144,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
    }
    rope_types = ("yarn",)

    def add_metadata(self, writer: GGUFWriter) -> None:
        super().add_metadata(writer)
        rope = self.rope_parameters().over(self.config.section("rope_scaling").fields)
        if rope.get("llama_4_scaling_beta"):
            writer.add_attn_temperature_scale(rope.number("llama_4_scaling_beta"))
