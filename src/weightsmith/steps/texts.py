"""`--text` for an ONNX model: the tokenizer beside it turns the text into its inputs."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from weightsmith.core.dtypes import Array
from weightsmith.core.errors import InputError
from weightsmith.core.extras import require_extra
from weightsmith.core.tensor import ArrayTensor, Tensor
from weightsmith.formats.configs import CONFIG
from weightsmith.sources.generators import DECODER_IDS, IDS, MASK, POSITIONS
from weightsmith.sources.inputs import Inputs
from weightsmith.sources.pretrained import Pretrained
from weightsmith.text.corpus import Corpus
from weightsmith.text.windows import calibration_mix, evaluation_windows

_CALIBRATION_TOKENS = 16_384


class GraphText:
    """Makes the samples of an ONNX model from text, a window for each, and says what each set came from."""

    def __init__(self, pretrained: Pretrained, trust_remote_code: bool, threads: int | None) -> None:
        graph = pretrained.model
        if not pretrained.has_config:
            raise InputError(
                f"--text needs the {CONFIG} and the tokenizer of {graph.label} beside it. Export to a "
                "folder, as in `export MODEL -o NAME/`, and give that folder, or use --inputs."
            )
        require_extra("torch", "Running a model on text")
        require_extra("onnx", "Running an ONNX model")
        from weightsmith.torch.pretrained import builder_for
        from weightsmith.torch.writers import GraphWriter

        with builder_for(pretrained, trust_remote_code) as builder:
            config = builder.describe()[0]
            self._writer = GraphWriter(graph, builder.tokenizer(), config, threads)
        start = pretrained.files.generation_setting("decoder_start_token_id")
        self._start = start if config.is_encoder_decoder else None

    def to_calibrate(self, corpus: Corpus) -> tuple[Corpus, Inputs]:
        mix = calibration_mix(corpus, self._writer, corpus.tokens or _CALIBRATION_TOKENS)
        return mix.corpus, self._inputs(corpus, mix.windows(self._writer))

    def to_evaluate(self, corpus: Corpus) -> tuple[Corpus, Inputs]:
        used, windows = evaluation_windows(corpus, self._writer)
        return used, self._inputs(corpus, windows)

    def to_split(self, corpus: Corpus) -> tuple[Corpus, Inputs]:
        """Return what is held out, and samples of which the last come from that and the rest calibrate."""
        fitted, held_out = corpus.split()
        used, last = self.to_evaluate(held_out)
        first = self.to_calibrate(fitted)[1]
        return used, replace(first, made=[*first.made, *last.made], held_out=len(last.made))

    def _inputs(self, corpus: Corpus, windows: Sequence[Array]) -> Inputs:
        assert corpus.file is not None
        made = [_arrays(row[None], self._start) for window in windows for row in window]
        return Inputs(corpus.file, made=made, is_text=True)


def _arrays(ids: Array, start: int | None) -> dict[str, Tensor]:
    """Return the inputs. A decoder that has a `start` token goes on where its encoder's half ends."""
    arrays = {}
    if start is not None:
        ids, rest = np.array_split(ids, 2, axis=1)
        arrays[DECODER_IDS] = np.hstack([[[start]], rest])
    ones = np.ones_like(ids)
    arrays |= {IDS: ids, MASK: ones, POSITIONS: ones.cumsum(1) - 1, "token_type_ids": 0 * ones}
    return {name: ArrayTensor(np.ascontiguousarray(array)) for name, array in arrays.items()}
