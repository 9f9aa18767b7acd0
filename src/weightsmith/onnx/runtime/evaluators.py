"""Evaluating ONNX models in onnxruntime."""

from dataclasses import dataclass, replace

from weightsmith.core.errors import InputError
from weightsmith.core.notes import collecting, note
from weightsmith.evaluation.budget import Budget, Rule
from weightsmith.evaluation.evaluator import Evaluator
from weightsmith.evaluation.outputs import Run
from weightsmith.formats.model import Model
from weightsmith.onnx.runtime.chains import Chain, start
from weightsmith.onnx.runtime.outputs import compare_outputs, loss_of, run_both
from weightsmith.onnx.runtime.pairs import with_decoder_ids
from weightsmith.onnx.runtime.samples import Samples
from weightsmith.onnx.runtime.sessions import Session
from weightsmith.onnx.runtime.split import Split
from weightsmith.sources.inputs import Inputs
from weightsmith.sources.pretrained import Pretrained

MOST_LOSS = 1e30  # stands for NaN or infinity in an output, and can still be summed and compared


class GraphEvaluator:
    """Evaluates models on all of the samples, which `data` names."""

    def __init__(
        self, original: Model, inputs: Inputs, data: str, rule: Rule | None, threads: int, chooses: bool
    ) -> None:
        self._original, self._data, self._rule, self._threads = start(original, threads), data, rule, threads
        with collecting():  # its notes are dropped, as the other model may take arrays that this does not
            samples = Samples(
                inputs, self._original, labelled=True
            )  # unfit ones are refused before long work
        if chooses:
            samples.require_variety()
        else:  # one sample may serve, however often it comes
            samples.require_values()
        first = self._original
        self._inputs = with_decoder_ids(inputs, first) if isinstance(first, Chain) else inputs

    def evaluate(self, other: Pretrained) -> Run:
        run = compare_outputs(self._original, start(other.model, self._threads), self._inputs, self._rule)
        return replace(run, data=self._data)


@dataclass
class PairEvaluator:
    """Evaluates an encoder by the decoder's logits, or once the `encoder` is settled, a decoder."""

    original: Chain
    split: Split
    rule: Rule | None
    encoder: Session | None = None

    def evaluate(self, graph: Session) -> Run:
        graphs = (self.encoder, graph) if self.encoder else (graph, self.original.decoder)
        changed = Chain(self.original.label, *graphs)
        return run_both(self.original, changed, self.split.held_out(), self.split.label, self.rule)


class HeldOutEvaluator:
    """Splits the samples: choices rest on most of them, and results are evaluated on the rest.

    A `narrowed` model is the original for inputs of fixed shapes, which the samples must suit. One graph of a
    pair is evaluated by the `whole`.
    """

    def __init__(
        self,
        original: Session,
        inputs: Inputs,
        budget: Budget | None,
        narrowed: Session | None = None,
        whole: Evaluator[Session] | None = None,
    ) -> None:
        self.original, self.narrowed = original, narrowed or original
        self._rule, self._whole = budget.rule if budget else None, whole
        samples, top1 = Samples(inputs, self.narrowed, labelled=True), budget.top1 if budget else None
        self.split = Split(samples, str(inputs), holds_out_most=top1 is not None)
        if not self.split.holds_out:
            if budget:
                raise InputError(
                    f"{inputs} holds one batch, and --budget needs others to hold out. Give more samples."
                )
            note("With one batch of inputs none is held out, so expect more error on others. Give more.")
        # This raises if the budget bounds none of the outputs, which is better known before the long work.
        if budget and top1:
            budget.require_enough(self.evaluate(original), samples.count)
        elif budget and not (budget.rule or whole):
            budget.spent(run_both(original, original, self.split.calibration("Checking", 1), str(inputs)))

    def evaluate(self, other: Session) -> Run:
        if self._whole:
            return self._whole.evaluate(other)
        return run_both(self.original, other, self.split.held_out(), self.split.label, self._rule)

    def loss(self, other: Session, activity: str, most: int) -> float:
        """Return the mean loss over at `most` so many of the calibration batches."""
        batches = self.split.calibration(activity, most)
        losses = [min(loss_of(self.original.run(b.feeds), other.run(b.feeds)), MOST_LOSS) for b in batches]
        return sum(losses) / len(losses)
