"""Keeping evaluation off the data that statistics were calibrated on."""

from weightsmith.core.errors import InputError
from weightsmith.core.extras import require_extra
from weightsmith.core.fingerprint import Fingerprint
from weightsmith.formats.model import Model
from weightsmith.formats.statistics import fingerprint_in
from weightsmith.sources.inputs import Inputs
from weightsmith.storage.locations import Location, label_of
from weightsmith.text.corpus import Corpus
from weightsmith.text.file import TextFile


def require_held_out(
    data: Corpus | Inputs | None, calibration: Location | None, model: Model, threads: int | None
) -> None:
    """Refuse to evaluate `model` on data that the statistics at `calibration` were made from."""
    if data is None or calibration is None or (seen := fingerprint_in(calibration)) is None:
        return
    if (given := fingerprint_of(data, model, threads)) and given.is_in(seen):
        flag = "--text" if isinstance(data, Corpus) else "--inputs"
        raise InputError(
            f"{label_of(calibration)} was calibrated on {data}, or on much of the same data, so the output "
            f"error would look smaller than it is. Give {flag} that calibration has not seen."
        )


def fingerprint_of(data: Corpus | Inputs, model: Model, threads: int | None) -> Fingerprint | None:
    """Return the data's fingerprint, or None for a model's own samples, which are drawn apart."""
    if isinstance(data, Corpus):
        return None if data.file is None else TextFile.open(data.file).fingerprint()
    require_extra("onnx", "Running a model on --inputs")
    from weightsmith.onnx.runtime.chains import start
    from weightsmith.onnx.runtime.samples import Samples

    return Fingerprint.of(Samples(data, start(model, threads)).hashes)
