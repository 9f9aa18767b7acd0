"""Gemma 3: Gemma 2 with norms on queries and keys, and a rope of their own for the layers with a window."""

from collections.abc import Iterator

from gguf import GGUFWriter

from weightsmith.formats.gguf.config import Config
from weightsmith.formats.gguf.families.gemma2 import FIXED, SLIDING, Gemma2
from weightsmith.formats.gguf.family import FULL
from weightsmith.formats.gguf.parts import Part
from weightsmith.formats.gguf.rope import complete_rope


class Gemma3(Gemma2):
    architecture = "gemma3"
    defaults = Gemma2.defaults | {
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
    }
    fixed = FIXED | {"attn_logit_softcapping": (None,)}
    has_head = True
    window_period = 6
    depth_of_27b = 62

    def block(self, number: int) -> Iterator[Part]:
        yield from super().block(number)
        yield from self.head_norms(self.head_size)

    def add_soft_caps(self, writer: GGUFWriter) -> None:
        if self.config.get("final_logit_softcapping"):
            writer.add_final_logit_softcapping(self.config.number("final_logit_softcapping"))

    def add_metadata(self, writer: GGUFWriter) -> None:
        super().add_metadata(writer)
        writer.add_rope_freq_base_swa(self.local_rope_base())

    def local_rope_base(self) -> float:
        ropes = self.config.section("rope_parameters")
        if ropes.fields.keys() - {SLIDING, FULL}:
            raise self.config.refusal("rope_parameters", f"given for {SLIDING} and {FULL}")
        local = complete_rope(ropes.section(SLIDING), self.config, "rope_local_base_freq", ("default",))
        return local.number("rope_theta")

    def rope_parameters(self) -> Config:
        return super().rope_parameters().section(FULL)
