"""What an engine offers for evaluation."""

from typing import Protocol, TypeVar

from weightsmith.evaluation.outputs import Run

Changed = TypeVar("Changed", contravariant=True)


class Evaluator(Protocol[Changed]):
    """Holds an original model and some data, and compares any number of changed models with it."""

    def evaluate(self, model: Changed, /) -> Run:
        """Run the model on the data, and return how far its outputs lie from the original's."""
