"""A release's README.md for the Hub, and its plot."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape

from huggingface_hub import ModelCardData

from weightsmith.core.units import format_bytes, format_share
from weightsmith.formats.gguf.general import licences_of
from weightsmith.formats.gguf.presets import PRESETS
from weightsmith.formats.model_card import as_one_licence
from weightsmith.jobs.quantize.release_report import ReleasedSize
from weightsmith.llama.memory import ContextMemory

PLOT = "loss-against-size.svg"
_WIDTH, _HEIGHT, _LEFT, _BELOW = 640, 340, 70, 50


@dataclass(frozen=True, kw_only=True)
class Card:
    """The names are plain. What else comes from the model goes through YAML, or is a quoted link."""

    name: str
    base: str | None  # its repository on the Hub
    is_base_quantized: bool  # and not a fine-tune of it
    has_adapter: bool
    metadata: Mapping[str, str]  # of the files
    sizes: Sequence[ReleasedSize]
    memory: ContextMemory | None

    def text(self) -> str:
        origin = f"[{self.base}](https://huggingface.co/{self.base})" if self.base else f"`{self.name}`"
        origin = origin if self.is_base_quantized or not self.base else f"a fine-tune of {origin}"
        origin += ", with its adapter merged," * self.has_adapter
        parts = [
            f"---\n{self._front_matter()}\n---",
            f"# `{self.name}` in GGUF",
            f"Quantised from {origin} with Weightsmith, for llama.cpp, Ollama and LM Studio.",
            self._terms(),
            self._table(),
            " ".join(self._legend()),
            f"![KL divergence against file size]({PLOT})" if self.plot() else "",
            "## Running",
            self._commands(),
        ]
        return "\n\n".join(filter(None, parts)) + "\n"

    def plot(self) -> str:
        """Return an SVG of the loss, on a log scale, against the size. It takes two measured sizes."""
        points = [(each.bytes, math.log10(each.kl), each.name) for each in self.sizes if each.kl]
        if len({size for size, _, _ in points}) < 2:
            return ""
        sizes, logs = [size for size, _, _ in points], [log for _, log, _ in points]
        margin, low, high = (max(sizes) - min(sizes)) / 6, math.floor(min(logs)), math.floor(max(logs)) + 1

        def x(size: float) -> int:
            return round(_LEFT + (_WIDTH - _LEFT - 20) * (size - min(sizes) + margin) / (8 * margin))

        def y(log: float) -> int:
            return round(20 + (_HEIGHT - _BELOW - 20) * (high - log) / (high - low))

        def label(text: str, left: float, top: float, anchor: str = "middle") -> str:
            return f'<text x="{left}" y="{top}" text-anchor="{anchor}">{escape(text)}</text>'

        shapes = ['<rect width="100%" height="100%" fill="#fff"/>', label("KL", _LEFT - 8, 10, "end")]
        for power in range(low, high + 1):
            shapes.append(f'<path d="M{_LEFT} {y(power)}H{_WIDTH - 20}" stroke="#dfe4ea"/>')
            shapes.append(label(f"{10.0**power:g}", _LEFT - 8, y(power) + 4, "end"))
        for size in (min(sizes) + step * 1.5 * margin for step in range(5)):
            shapes.append(label(format_bytes(size), x(size), _HEIGHT - _BELOW + 22))
        line = " ".join(f"{x(size)},{y(log)}" for size, log, _ in points)
        shapes.append(f'<polyline points="{line}" fill="none" stroke="#2563a8" stroke-width="2"/>')
        for size, log, name in points:
            shapes.append(f'<circle cx="{x(size)}" cy="{y(log)}" r="4" fill="#2563a8"/>')
            shapes.append(label(name, x(size) + 7, y(log) - 7, "start"))
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" fill="#1c2530" '
            f'font-family="sans-serif" font-size="12">{"".join(shapes)}</svg>\n'
        )

    @property
    def _is_embedder(self) -> bool:
        return any(key.endswith(".pooling_type") for key in self.metadata)

    def _terms(self) -> str:
        owners = "the original and of the adapter" if self.has_adapter else "the original"
        links = ", ".join(f"<{each}>" for each in licences_of(self.metadata).get("license_link", ()))
        return f"The licence terms of {owners} apply" + (f": {links}." if links else ".")

    def _front_matter(self) -> str:
        data = ModelCardData(
            base_model=self.base,
            pipeline_tag="feature-extraction" if self._is_embedder else "text-generation",
            tags=["gguf", "weightsmith"],
            base_model_relation=self.base and ("quantized" if self.is_base_quantized else "finetune"),
        )
        for key, value in as_one_licence(licences_of(self.metadata)).items():
            data[key] = value
        return data.to_yaml()

    def _table(self) -> str:
        beside = self.memory.cache + self.memory.buffers if self.memory else None
        rows = [["File", "Size", "Bits a weight", "Memory", "KL", "Same top token"], ["---", *["--:"] * 5]]
        rows += [
            [
                f"[{each.name}]({each.files[0]})" + f", in {len(each.files)} parts" * (len(each.files) > 1),
                format_bytes(each.bytes),
                f"{each.bits_per_weight:.2f}",
                "-" if beside is None else format_bytes(each.bytes + beside),
                "-" if each.kl is None else f"{each.kl:.2g}",
                "-" if each.top1_agreement is None else format_share(each.top1_agreement),
            ]
            for each in self.sizes
        ]
        return "\n".join(f"| {' | '.join(row)} |" for row in rows)

    def _legend(self) -> list[str]:
        sentences = []
        if any(each.name in PRESETS for each in self.sizes):
            sentences.append(
                "A mixed size is as large as llama-quantize's, with types chosen for this model."
            )
        if blind := [each.name for each in self.sizes if not each.is_calibrated]:
            sentences.append(f"Rounded with no calibration: {', '.join(blind)}.")
        if any(each.kl is None for each in self.sizes) or not self.memory:
            sentences.append("A dash stands for what was not measured.")
        if self.memory:
            sentences.append(f"Memory is llama.cpp's, with a context of {self.memory.context:,} tokens.")
        if places := dict.fromkeys(each.measured_on for each in self.sizes if each.measured_on):
            sentences.append(
                "KL is the mean Kullback-Leibler divergence from the original's predictions, in nats, and "
                f"lower is better. It was measured {' or '.join(places)}."
            )
        return sentences

    def _commands(self) -> str:
        flags = " --embeddings" * self._is_embedder + (f" -c {self.memory.context}" if self.memory else "")
        text = "\n".join(["```sh", *(f"llama-server -m {x.files[0]}{flags}" for x in self.sizes), "```"])
        if all(len(each.files) > 1 for each in self.sizes):
            return text
        name = self.name.lower()
        return (
            f"{text}\n\nOllama takes the file that the Modelfile's first line names."
            f"\n\n```sh\nollama create {name} -f Modelfile\nollama run {name}\n```"
        )
