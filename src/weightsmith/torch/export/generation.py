"""`--cache`: a folder that generates, written once its graphs have generated as torch does."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from weightsmith.core.errors import CheckError, InputError
from weightsmith.core.progress import announced, progress
from weightsmith.formats.registry import read_model
from weightsmith.onnx.graph.files import write_graphs
from weightsmith.onnx.runtime.chains import Chain
from weightsmith.onnx.runtime.sessions import Session
from weightsmith.sources.generators import (
    DECODER,
    DECODER_IDS,
    ENCODER,
    GRAPH,
    IDS,
    LOGITS,
    MASK,
)
from weightsmith.storage.local import LocalTree
from weightsmith.storage.outputs import Output
from weightsmith.torch.errors import explained
from weightsmith.torch.export.check import NO_FILE, compare_outputs
from weightsmith.torch.export.decoders import decoder_recipe, encoder_recipe, require_generator
from weightsmith.torch.export.pipeline import (
    ExportSettings,
    TracedGraph,
    WriteFolder,
    checked_graph,
    exporting,
    report_on,
    traced_graph,
)
from weightsmith.torch.export.recipe import Recipe, Tensors, format_shapes
from weightsmith.torch.export.reference_runs import ReferenceRun
from weightsmith.torch.export.report import Check, ExportReport

# The rows of a batch, the tokens of its prompt, and how many of those the first step takes.
_PROMPTS = ((3, 9, 9), (1, 1, 1), (2, 21, 8))
_GENERATED = 8


def export_generator(
    whole: Recipe, output: Output, settings: ExportSettings, write: WriteFolder
) -> ExportReport:
    """Export the `whole` model with a key-value cache, as a folder."""
    require_generator(whole)
    with exporting(whole, output, settings) as (whole, scratch):
        step, encoder = decoder_recipe(whole), encoder_recipe(whole)
        graphs = {ENCODER: checked_graph(encoder, settings, scratch)} if encoder else {}
        name = DECODER if encoder else GRAPH
        graphs[name] = _decoder_graph(step, settings, scratch)
        files = write_graphs({file: graph.model for file, graph in graphs.items()}, scratch, as_folder=True)
        checks = _check(whole, scratch, name, settings)
        graphs[name] = replace(graphs[name], checks=checks)
        size = write(files)
    return report_on(whole.label, graphs, output, size, settings)


def _decoder_graph(step: Recipe, settings: ExportSettings, scratch: Path) -> TracedGraph:
    assert step.example
    with progress("Tracing", 1):
        with explained(f"{step.label} does not run in torch from a flat cache", "Export it without --cache."):
            run = ReferenceRun({}, step.example, step.call(step.example))
        return traced_graph(step, [run], settings, scratch)


def _check(whole: Recipe, folder: Path, name: str, settings: ExportSettings) -> list[Check]:
    """Generate with the graphs, and require each step's logits to match torch's, computed with no cache."""

    def session(file: str) -> Session:
        return Session(read_model(LocalTree(folder), file), threads=settings.threads, label="the graph")

    generator, checks = torch.Generator().manual_seed(1), []
    try:
        encoder, decoder = session(ENCODER) if name == DECODER else None, session(name)
        for rows, length, first in announced("Generating", _PROMPTS, len(_PROMPTS)):
            prompt = _prompt(whole, rows, length, generator)
            checks.append(_generate(whole, encoder, decoder, prompt, first, settings.atol))
    except InputError as error:
        raise CheckError(f"The export of {whole.label} cannot generate: {error} {NO_FILE}") from error
    return checks


def _prompt(whole: Recipe, rows: int, length: int, generator: torch.Generator) -> Tensors:
    """Return a prompt padded as for `generate`: on the right for an encoder, on the left for a decoder."""
    config: Any = whole.model.config
    longest = getattr(config.get_text_config(decoder=True), "max_position_embeddings", None) or 0
    length = min(length, max(1, longest - _GENERATED - 2)) if longest > 0 else length
    if DECODER_IDS in whole.axes:
        sizes = {**whole.sizes, "batch": rows, "sequence": length + 2, "decoder_sequence": -(-length // 2)}
        sample = whole.sample(whole.shapes(sizes), generator)
        return sample | {DECODER_IDS: sample[DECODER_IDS][:1].repeat(rows, 1)}  # which is never padded
    sample = whole.sample(whole.shapes({"batch": rows, "sequence": length}), generator)
    return {name: sample[name].flip(1) for name in (IDS, MASK) if name in sample}


def _generate(
    whole: Recipe, encoder: Session | None, decoder: Session, prompt: Tensors, first: int, atol: float
) -> Check:
    feeds = {name: tensor.numpy() for name, tensor in prompt.items()}
    feeds = Chain(whole.label, encoder, decoder).for_decoder(feeds) if encoder else feeds
    decoding, ids = decoder.decoding(feeds), [feeds[IDS]]
    logits = [decoding.step(part) for part in np.hsplit(ids[0], [first]) if part.size]
    for _ in range(_GENERATED):
        token, its_logits = decoding.greedy(logits[-1])
        ids.append(token)
        logits.append(its_logits)

    text = torch.from_numpy(np.hstack(ids))
    mask = torch.ones_like(text)
    if not encoder and MASK in prompt:
        mask[:, :-_GENERATED] = prompt[MASK]
    inputs = (
        prompt | {DECODER_IDS: text} if encoder else {name: {IDS: text, MASK: mask}[name] for name in prompt}
    )
    with explained(f"{whole.label} does not run in torch at {format_shapes(inputs)}", NO_FILE):
        expected = whole.call(inputs)[LOGITS][mask > 0]
    errors, mismatch = compare_outputs(
        {LOGITS: np.hstack(logits)[mask.numpy() > 0]}, {LOGITS: expected}, atol
    )
    if mismatch:
        raise CheckError(
            f"The export of {whole.label} does not generate as torch does from {format_shapes(prompt)}: "
            f"{mismatch}. Export it without --cache. {NO_FILE}"
        )
    shapes = {name: list(tensor.shape) for name, tensor in prompt.items()}
    return Check(shapes=shapes, errors=errors, reordered=0, generated=_GENERATED)
