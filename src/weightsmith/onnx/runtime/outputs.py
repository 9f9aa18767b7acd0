"""How far one model's outputs lie from another's on the same inputs."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from itertools import chain, cycle
from statistics import median
from typing import Any

import numpy as np

from weightsmith.core.dtypes import is_float
from weightsmith.core.errors import InputError
from weightsmith.core.machine import describe_machine
from weightsmith.core.notes import note
from weightsmith.core.progress import announced
from weightsmith.evaluation.accuracy import AccuracyTally
from weightsmith.evaluation.budget import Rule, is_accepted
from weightsmith.evaluation.outputs import Perplexity, Run, Tally, looks_like_logits
from weightsmith.onnx.runtime.cache import is_cache
from weightsmith.onnx.runtime.chains import Runnable
from weightsmith.onnx.runtime.labels import class_output
from weightsmith.onnx.runtime.samples import Batch, Samples
from weightsmith.sources.generators import DECODER_IDS, IDS, LOGITS
from weightsmith.sources.inputs import Inputs

# A batch is as large as keeps its inputs and outputs within this: a language model's logits are huge.
_BATCH_BYTES = 8 << 20
_MOST_IN_BATCH = 32

# KL from fewer distributions than this says more about how sure the model was than about the noise.
_ENOUGH_DISTRIBUTIONS = 16


def compare_outputs(first: Runnable, second: Runnable, inputs: Inputs, rule: Rule | None = None) -> Run:
    """Run both models on all the samples, in batches as large as memory allows."""
    samples = Samples(inputs, first, second, labelled=True)
    batch = next(samples.batches())
    _pair_outputs(first, second, batch.feeds)  # which refuses two unlike models before they run
    arrays = [*batch.feeds.values(), *first.run(batch.feeds).values(), *second.run(batch.feeds).values()]
    sample_bytes = sum(array.nbytes for array in arrays if isinstance(array, np.ndarray)) // batch.size
    batches = samples.batches(max(1, min(_MOST_IN_BATCH, _BATCH_BYTES // max(1, sample_bytes))))
    batches = announced("Running", batches, samples.count, lambda each: each.count)
    return run_both(first, second, batches, str(inputs), rule, per_batch=False)


def run_both(
    first: Runnable,
    second: Runnable,
    batches: Iterable[Batch],
    data: str,
    rule: Rule | None = None,
    per_batch: bool = True,
) -> Run:
    """Run both models on the batches, which `data` names. Outputs pair by name, or else by position.

    The times are the median `per_batch`, or else the total. Decoders that start empty are timed by the token.
    """
    head = next(rest := iter(batches))
    pairs = _pair_outputs(first, second, head.feeds)
    per_token = first.starts_empty(head.feeds) and second.starts_empty(head.feeds)
    tallies: dict[str, Tally] = {}
    seconds: tuple[list[float], list[float]] = [], []
    kept: tuple[defaultdict[str, list[Any]], ...] = defaultdict(list), defaultdict(list)  # for the rule
    perplexities, samples, tokens = (Perplexity(), Perplexity()), 0, 0
    accuracy = None
    # They take turns to go first, which is slower.
    for batch, order in zip(chain([head], rest), cycle((1, -1))):
        (a, seconds_a), (b, seconds_b) = [
            each.timed_by_token(batch.feeds) if per_token else each.timed(batch.feeds)
            for each in (first, second)[::order]
        ][::order]
        seconds[0].append(seconds_a)
        seconds[1].append(seconds_b)
        for name, counterpart in pairs.items():
            both = batch.trim(a[name]), batch.trim(b[counterpart])
            tallies.setdefault(name, Tally(name, looks_like_logits(name, a[name]))).add(*both)
            for outputs, values in zip(kept if rule else (), both, strict=False):
                outputs[name].append(values)
        if batch.labels is not None and (name := class_output(a, batch.size) or "") in pairs:
            accuracy = accuracy or AccuracyTally(name)
            accuracy.add(batch.trim(a[name]), batch.trim(b[pairs[name]]), batch.labels)
        if batch.is_text:
            ids = batch.feeds.get(DECODER_IDS, batch.feeds[IDS])[0]
            tokens += len(ids)
            for perplexity, results in zip(perplexities if per_token else (), (a, b), strict=False):
                perplexity.add(results[LOGITS][0, :-1], ids[1:])
        samples += batch.count
    seconds_a, seconds_b = map(median, seconds)
    if not (per_token or per_batch):  # a total that one slow run cannot bend
        seconds_a = sum(seconds[0])
        seconds_b = seconds_a * median(y / (x or y or 1) for x, y in zip(*seconds, strict=True))
    return Run(
        data=data,
        samples=samples,
        tokens=tokens or None,
        outputs=[tally.result() for tally in tallies.values()],
        missing=[name for name in first.outputs_from(head.feeds) if name not in pairs],
        perplexity_a=perplexities[0].result(),
        perplexity_b=perplexities[1].result(),
        seconds_a=seconds_a,
        seconds_b=seconds_b,
        accuracy=accuracy.result() if accuracy else None,
        shapes={name: list(each.shape) for name, each in head.feeds.items()},
        machine=describe_machine(first.threads),
        per_token=per_token,
        per_batch=per_batch and not per_token,
        accepted=is_accepted(rule, *kept) if rule else None,
    )


def loss_of(
    expected: Mapping[str, Any], actual: Mapping[str, Any], *, by_kl: bool = True, if_reshaped: float = 1.0
) -> float:
    """Return the error of one run's float outputs, as one number that follows the power of the noise.

    That is the KL of a sequence of logits, and the squared relative error of anything else. An output may
    change its shape, as when a detector finds another number of boxes.
    """
    total = 0.0
    for name, values in expected.items():
        if is_cache(name) or not (isinstance(values, np.ndarray) and is_float(values.dtype)):
            continue
        tally = Tally(name, by_kl and values.ndim == 3 and looks_like_logits(name, values))
        tally.add(values, actual[name])
        error = tally.result()
        if error.relative_error is None:
            total += math.inf if values.shape == actual[name].shape else if_reshaped
        elif tally.holds_logits and error.kl is not None and tally.distributions >= _ENOUGH_DISTRIBUTIONS:
            total += error.kl
        else:
            total += error.relative_error * error.relative_error
    return total


def _pair_outputs(first: Runnable, second: Runnable, given: Collection[str]) -> dict[str, str]:
    firsts, seconds = first.outputs_from(given), second.outputs_from(given)
    pairs = {name: name for name in firsts if name in seconds}
    only_first = [name for name in firsts if name not in pairs]
    only_second = [name for name in seconds if name not in pairs]
    if len(only_first) == len(only_second):
        renamed = dict(zip(only_first, only_second, strict=True))
        note(*(f"{a!r} is compared with {b!r}, by position." for a, b in renamed.items()))
        return pairs | renamed
    if not pairs:
        raise InputError(
            f"{first.label} and {second.label} have no output in common: one gives {only_first}, and the "
            f"other {only_second}. Compare two versions of one model."
        )
    note(*(f"Only one model has the output {name!r}." for name in only_first + only_second))
    return pairs
