"""A mixture's experts, which llama.cpp wants as one stack for each projection."""

from dataclasses import dataclass

from gguf import MODEL_TENSOR as T
from gguf import GGUFWriter

from weightsmith.formats.gguf.config import Config
from weightsmith.formats.gguf.parts import Part, halves

_STACKS = (T.FFN_GATE_EXP, T.FFN_UP_EXP, T.FFN_DOWN_EXP)


@dataclass(frozen=True)
class Experts:
    """Checkpoints hold them in two forms. Each gives the gate, up and down projections, in that order."""

    count: int
    used: int  # for each token
    inner: int
    width: int

    @staticmethod
    def of(config: Config, count: str, inner: str, used: str = "num_experts_per_tok") -> "Experts":
        """Read them from the settings of these names."""
        experts = Experts(*map(config.count, (count, used, inner, "hidden_size")))
        if experts.used > experts.count:
            raise config.refusal(used, f"at most {count}")
        return experts

    def router(self, module: str) -> Part:
        return Part(f"{module}.weight", T.FFN_GATE_INP, (self.count, self.width))

    def stacked(self, gate_up: str, down: str) -> list[Part]:
        return [
            *halves(gate_up, _STACKS[:2], self.count, 2 * self.inner, self.width),
            Part(down, _STACKS[2], (self.count, self.width, self.inner)),
        ]

    def stacked_in(self, module: str) -> list[Part]:
        """Return the stacks under the names of transformers 5."""
        return self.stacked(f"{module}.gate_up_proj", f"{module}.down_proj")

    def one_by_one(self, module: str, *names: str) -> list[Part]:
        shapes = (self.inner, self.width), (self.inner, self.width), (self.width, self.inner)
        return [
            Part(f"{module}.{{}}.{name}.weight", target, shape, experts=self.count)
            for name, target, shape in zip(names, _STACKS, shapes, strict=True)
        ]

    def add_metadata(self, writer: GGUFWriter) -> None:
        writer.add_expert_count(self.count)
        writer.add_expert_used_count(self.used)
        writer.add_expert_feed_forward_length(self.inner)
