"""Statistics of a live module's layers, from running it forwards and backwards."""

from weightsmith.torch.calibration.entry import calibrate

__all__ = ["calibrate"]
