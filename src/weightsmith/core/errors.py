"""The errors that Weightsmith raises. A message names the file, the tensor, the cause and the remedy."""


class WeightsmithError(Exception):
    """Base of every error that bad input or a failed job raises."""

    exit_status = 1


class InputError(WeightsmithError):
    """A source is missing, damaged, past a limit, or unfit for the job."""


class OutputError(WeightsmithError):
    """An output cannot be written, or would replace something."""


class MissingExtraError(WeightsmithError):
    """The job needs an optional dependency that is not installed."""


class UsageError(WeightsmithError, ValueError):
    """An option is out of range, or options contradict each other."""

    exit_status = 2


class CheckError(WeightsmithError):
    """A check was not met, and so there is no result to report on."""

    exit_status = 3
