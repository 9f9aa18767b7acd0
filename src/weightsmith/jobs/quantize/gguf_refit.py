"""Whether a GGUF file's layers are refitted as they are rounded, and having llama.cpp do that."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING

from weightsmith.core.dtypes import Array
from weightsmith.core.errors import UsageError, WeightsmithError
from weightsmith.core.notes import note
from weightsmith.core.parallel import thread_count
from weightsmith.formats.statistics import fingerprint_in
from weightsmith.jobs.quantize.gguf_evaluation import as_gguf
from weightsmith.quant.model import QuantizedModel
from weightsmith.quant.quantizer import Quantizer, Rounder
from weightsmith.quant.schemes.scheme import Scheme
from weightsmith.sources.pretrained import Pretrained
from weightsmith.steps.calibration import CalibrationSource
from weightsmith.steps.evaluate import Runner, require_llama

if TYPE_CHECKING:
    from weightsmith.formats.gguf.conversion import Conversion

_MOST_BITS = 4  # by default


class Refitter:
    def __init__(
        self,
        is_asked: bool | None,
        original: Pretrained,
        conversion: "Conversion",
        data: CalibrationSource,
        runner: Runner,
    ) -> None:
        has_statistics = data.calibrates or data.calibration is not None
        if is_asked and not has_statistics:
            raise UsageError("--refit needs statistics, so it cannot go with --imatrix or --no-calibration.")
        if is_asked:
            require_llama("Refitting", runner)
        self._is_asked = is_asked if has_statistics else False
        self._original, self._conversion, self._runner = original, conversion, runner
        self.corpus = data.fitted_on
        self._is_other_text = data.calibration is not None and fingerprint_in(data.calibration) is not None
        self._texts: Array | None = None

    def quantize(self, quantizer: Quantizer, schemes: Mapping[str, Scheme]) -> QuantizedModel:
        if self._is_asked is False or (not self._is_asked and quantizer.bits_of(schemes) >= _MOST_BITS):
            return quantizer.quantize(schemes)
        if self._is_other_text and not self._is_asked:  # its own samples would pull it away from that text
            note(
                "It was not refitted, as the statistics do not hold their text. Give that as --text in place "
                "of --calibration, or give --refit to use the model's own samples."
            )
            return quantizer.quantize(schemes)
        try:
            return quantizer.quantize(schemes, partial(self._refit, set(schemes)))
        except (WeightsmithError, MemoryError) as error:
            if self._is_asked:
                raise
            note(f"It was not refitted, and so loses more. {error}")
            self._is_asked = False
            return quantizer.quantize(schemes)

    def _refit(self, names: set[str], rounder: Rounder) -> None:
        require_llama("Refitting", self._runner)
        from weightsmith.llama.process import loaded
        from weightsmith.llama.refit import refit, refit_texts

        label, device, threads = self._original.label, self._runner.device, thread_count(self._runner.threads)
        with (
            as_gguf(self._original, self._conversion) as floats,
            loaded(floats.model, label, device, threads) as llama,
        ):
            if self._texts is None:
                self.corpus, self._texts = llama.call(refit_texts, self.corpus)
            llama.answer = rounder
            llama.call(refit, self._texts, names)
