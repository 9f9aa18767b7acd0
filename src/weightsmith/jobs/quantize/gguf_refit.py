"""Whether a GGUF file's layers are refitted as they are rounded, and having llama.cpp do that."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING

from weightsmith.core.dtypes import Array
from weightsmith.core.errors import UsageError, WeightsmithError
from weightsmith.core.notes import note
from weightsmith.core.parallel import core_count
from weightsmith.formats.statistics import fingerprint_in
from weightsmith.jobs.quantize.gguf_evaluation import RISKY_BITS, as_gguf
from weightsmith.quant.model import QuantizedModel
from weightsmith.quant.quantizer import Quantizer, Rounder
from weightsmith.quant.schemes.scheme import Scheme
from weightsmith.sources.pretrained import Pretrained
from weightsmith.steps.calibration import CalibrationSource
from weightsmith.steps.evaluate import Runner, require_llama

if TYPE_CHECKING:
    from weightsmith.formats.gguf.conversion import Conversion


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
        self._texts: Array | None = None
        self._obstacle = ""  # to refitting by default
        if not is_asked and data.calibration is not None and fingerprint_in(data.calibration) is not None:
            self._obstacle = (  # its own samples would pull it away from that text
                "The statistics do not hold their text. Give that as --text in place of --calibration, or "
                "give --refit to use the model's own samples."
            )

    def is_wanted(self, bits: float) -> bool:
        return bits < RISKY_BITS if self._is_asked is None else self._is_asked

    def quantize(self, quantizer: Quantizer, schemes: Mapping[str, Scheme]) -> QuantizedModel:
        if self.is_wanted(quantizer.bits_of(schemes)):
            try:
                if not self._obstacle:
                    return quantizer.quantize(schemes, partial(self._refit, set(schemes)))
            except (WeightsmithError, MemoryError) as error:
                if self._is_asked:
                    raise
                self._obstacle = str(error) or "The memory ran out."
            note(f"It was not refitted, and so loses more. {self._obstacle}")
        return quantizer.quantize(schemes)

    def _refit(self, names: set[str], rounder: Rounder) -> None:
        require_llama("Refitting", self._runner)
        from weightsmith.llama.process import loaded
        from weightsmith.llama.refit import refit, refit_texts

        label, device, threads = self._original.label, self._runner.device, core_count(self._runner.threads)
        with (
            as_gguf(self._original, self._conversion) as floats,
            loaded(floats.model, label, device, threads) as llama,
        ):
            if self._texts is None:
                self.corpus, self._texts = llama.call(refit_texts, self.corpus)
            llama.answer = rounder
            llama.call(refit, self._texts, names)
