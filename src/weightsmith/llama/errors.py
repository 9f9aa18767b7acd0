"""What to tell the user when llama.cpp fails, from what it has logged."""

import re
import signal

from weightsmith.core.errors import InputError, UnfamiliarError, first_line

_PLACE = re.compile(r"^\S+:\d+: |^\w+: (error loading model: )?")  # in llama.cpp's source
_KILLED = -9


class Refusal(Exception):
    """A call has failed, and llama.cpp has logged why."""


def refusal(log: list[str], label: str) -> InputError:
    if found := re.search("unknown model architecture: ('.*')", "\n".join(log)):
        return UnfamiliarError(
            f"The installed llama.cpp lacks {found[1]}, the architecture of {label}. Try: pip install "
            f"--upgrade llama-cpp-python. Or `quantize` it with --imatrix FILE or --no-calibration, and "
            "neither --text nor --budget, which needs no run."
        )
    cause = first_line(_PLACE.sub("", log[0])) if log else "it gave no cause"
    return InputError(f"llama.cpp cannot run {label}: {cause}.")


def crash(log: list[str], label: str, status: int) -> InputError:
    if status == _KILLED:
        return InputError(f"llama.cpp was killed while it ran {label}, perhaps for want of memory.")
    ending = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    cause = first_line(_PLACE.sub("", log[-1]) if log else ending)
    return InputError(
        f"llama.cpp crashed on {label}: {cause}. Convert the model again, or try: pip install --upgrade "
        "llama-cpp-python"
    )
