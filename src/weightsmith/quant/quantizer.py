"""Quantising a whole model. Each thread holds one matrix at a time, and the rest waits on disk."""

import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import chain, filterfalse
from pathlib import Path
from typing import TypeAlias, TypeVar

import numpy as np

from weightsmith.core.dtypes import Array, as_float32
from weightsmith.core.errors import InputError
from weightsmith.core.machine import free_memory
from weightsmith.core.parallel import matrix_map
from weightsmith.core.progress import announced
from weightsmith.core.strided import contiguous_view
from weightsmith.core.tensor import ArrayTensor
from weightsmith.quant.allocate import Candidate, Candidates, with_guesses
from weightsmith.quant.drift import Correction
from weightsmith.quant.estimate import estimate_losses
from weightsmith.quant.model import Matrix, MatrixSet, QuantizedModel
from weightsmith.quant.round import RoundingPlan
from weightsmith.quant.schemes.scheme import Quantized, Scheme
from weightsmith.quant.statistics import ModelStatistics
from weightsmith.storage.needs import Needs
from weightsmith.storage.spill import Spill

T = TypeVar("T")
# Rounds a set by its name. A set of one matrix may be corrected first.
Rounder: TypeAlias = Callable[[str, Correction | None], list[Quantized]]
Refit: TypeAlias = Callable[[Rounder], None]
Codes: TypeAlias = Callable[[], Quantized]

_SAMPLED_EXPERTS = 16
_BYTES_PER_THREAD = 256 << 20  # a matrix that needs more has all the threads to itself
_MOST_AT_ONCE = 1 << 28  # weights
_CODE_BYTES = 1.5  # for each weight, with its scales, as they wait on disk
_SEARCH_OPERATIONS = 15_000  # for each weight


class Quantizer:
    """Unless it refits a matrix, it factorises its Hessian once, and rounds it to each scheme once."""

    def __init__(self, sets: Mapping[str, MatrixSet], statistics: ModelStatistics, threads: int) -> None:
        self._sets, self._statistics, self._threads = sets, statistics, threads
        self._bands = {matrix: _bands_of(matrix) for each in sets.values() for matrix in each.matrices}
        self._schemes = {
            part: each.schemes
            for each in sets.values()
            for matrix in each.matrices
            for part in (matrix, *self._bands[matrix])
        }
        self._plans: dict[Matrix, Callable[[], RoundingPlan]] = {}
        self._codes: dict[tuple[Matrix, Scheme], Codes] = {}
        self._spill = Spill()

    def candidates(self) -> dict[str, Candidates[Scheme]]:
        """Estimate the loss of each set of matrices in each of its schemes, where it has a choice."""

        def estimate(matrix: Matrix, threads: int) -> Array:
            if bands := self._bands.get(matrix):
                return reduce(np.add, (estimate(band, threads) for band in bands))
            plan = self._plan(matrix, weights := self._read(matrix))
            if matrix in kept:
                self._plans[matrix] = self._spill.keep_object(plan)
            losses = np.array(estimate_losses(weights, plan, self._schemes[matrix]))
            return losses if matrix.source in self._statistics else losses * matrix.importance

        sampled = {name: _sample_of(each) for name, each in self._sets.items()}
        # A factor takes long to make again, but all of them take as much disk as the model.
        kept = {x for name, own in sampled.items() if len(own) == len(self._sets[name].matrices) for x in own}
        scratch = sum(2 * each.weights.shape[1] ** 2 for each in kept) + needs_of(self._sets).disk[0][1]
        kept = kept if 2 * scratch < shutil.disk_usage(tempfile.gettempdir()).free else set()
        losses = dict(
            self._map("Estimating", estimate, [matrix for each in sampled.values() for matrix in each])
        )
        candidates = {}
        for name, each in self._sets.items():
            totals = len(each.matrices) * np.mean([losses[x] for x in sampled[name]] or [np.zeros(1)], axis=0)
            options = [
                Candidate(s, s.bits, loss) for s, loss in zip(each.schemes, totals.tolist(), strict=True)
            ]
            candidates[name] = Candidates(options, each.size)
        return with_guesses(candidates, [name for name, each in self._sets.items() if each.is_unmeasured])

    def quantize(self, schemes: Mapping[str, Scheme], refit: Refit | None = None) -> QuantizedModel:
        """Round each set of matrices to the scheme that was chosen for it.

        `refit` runs the model, and has sets rounded as it meets them. Any others are rounded afterwards.
        """
        chosen = {matrix: scheme for name, scheme in schemes.items() for matrix in self._sets[name].matrices}
        codes: dict[Matrix, Codes] = {}
        refitted: set[str] = set()

        def round_matrix(matrix: Matrix, threads: int, correction: Correction | None = None) -> Codes:
            return self._round(matrix, chosen[matrix], threads, correction)

        def round_set(name: str, correction: Correction | None) -> list[Quantized]:
            refitted.update([name] if correction else [])
            due = [matrix for matrix in self._sets[name].matrices if matrix not in codes]
            codes.update(self._map(None, partial(round_matrix, correction=correction), due))
            return [codes[matrix]() for matrix in self._sets[name].matrices]

        if refit:
            refit(round_set)
        due = [matrix for matrix in chosen if matrix not in codes]
        codes |= self._map("Rounding", round_matrix, due)
        return QuantizedModel(schemes, codes, self.bits_of(schemes), refitted)

    def bits_of(self, schemes: Mapping[str, Scheme]) -> float:
        """Return the bits for each weight that is rounded."""
        sizes = [self._sets[name].size for name in schemes]
        return float(np.average([each.bits for each in schemes.values()], weights=sizes))

    def _round(self, matrix: Matrix, scheme: Scheme, threads: int, correction: Correction | None) -> Codes:
        if correction:
            weights = self._read(matrix) + correction.shift
            return self._spill.keep_object(
                self._plan(matrix, weights, correction).round(weights[None], scheme, threads)
            )
        if bands := self._bands.get(matrix):
            parts = [self._round(band, scheme, threads, None) for band in bands]
            rows = np.array_split(np.arange(matrix.weights.shape[0]), len(bands))
            return lambda: Quantized.joined((each() for each in parts), rows)
        if (matrix, scheme) not in self._codes:
            weights = self._read(matrix)
            plan = self._plans[matrix]() if matrix in self._plans else self._plan(matrix, weights)
            self._codes[matrix, scheme] = self._spill.keep_object(plan.round(weights[None], scheme, threads))
        return self._codes[matrix, scheme]

    def _plan(self, matrix: Matrix, weights: Array, correction: Correction | None = None) -> RoundingPlan:
        if matrix.source not in self._statistics:
            return RoundingPlan.of(weights[None], self._schemes[matrix], matrix.input_power)
        statistics = self._statistics.of_group(matrix.source, matrix.expert).of_rows(0, matrix.source_rows)
        statistics = statistics if matrix.columns is None else statistics.of_inputs(matrix.columns)
        statistics = correction.blended(statistics) if correction else statistics
        return RoundingPlan.of(weights[None], self._schemes[matrix], statistics)

    def _read(self, matrix: Matrix) -> Array:
        weights = matrix.weights.numpy()
        largest = min(each.largest_weight for each in self._schemes[matrix])
        if not all(
            float(np.abs(as_float32(each)).max()) <= largest for each in ArrayTensor(weights).chunks()
        ):
            raise InputError(
                f"Tensor {matrix.source!r} holds NaN, or a weight beyond ±{largest:,.6g}, which a scale may "
                "not reach. Repair it, or leave it in floats with --exclude."
            )
        return weights

    def _map(
        self, activity: str | None, work: Callable[[Matrix, int], T], matrices: Sequence[Matrix]
    ) -> Iterator[tuple[Matrix, T]]:
        """Small matrices go side by side, and the others take turns. `work` is given its threads."""
        threads = self._threads
        small = [
            each for each in matrices if _bytes_for(each) <= _BYTES_PER_THREAD and len(matrices) >= threads
        ]
        large = list(filterfalse(set(small).__contains__, matrices))
        workers = max(1, min(threads, free_memory() // (2 * max(map(_bytes_for, small), default=1))))
        done = chain(
            matrix_map(lambda each: (each, work(each, 1)), small, workers, 0),
            matrix_map(lambda each: (each, work(each, threads)), large, threads, sys.maxsize),
        )
        total = sum(each.weights.size for each in matrices)
        return announced(activity, done, total, lambda each: each[0].weights.size) if activity else done


def needs_of(sets: Mapping[str, MatrixSet], has_hessians: bool = True) -> Needs:
    """Return what it takes to estimate and round them once."""
    matrices = [matrix for each in sets.values() for matrix in each.matrices]
    shapes = [each.weights.shape for each in matrices]
    return Needs(
        sum(rows * n * _SEARCH_OPERATIONS + has_hessians * (4 * rows + n) * n**2 for rows, n in shapes),
        max(_bytes_for(each, has_hessians) for each in matrices),
        ((Path(tempfile.gettempdir()), _CODE_BYTES * sum(each.size for each in sets.values())),),
    )


def _bytes_for(matrix: Matrix, has_hessian: bool = True) -> int:
    size = matrix.weights.size
    return max(6 * min(size, _MOST_AT_ONCE), 2 * size) + has_hessian * 12 * matrix.weights.shape[1] ** 2


def _bands_of(matrix: Matrix) -> list[Matrix]:
    """Return the runs of rows in which a huge matrix is rounded, such as an embedding for every layer."""
    (outputs, inputs), count = matrix.weights.shape, -(-matrix.weights.size // _MOST_AT_ONCE)
    return [
        replace(
            matrix,
            weights=contiguous_view(matrix.weights, (len(rows), inputs), int(rows[0]) * inputs),
            rows=matrix.source_rows[rows],
        )
        for rows in (np.array_split(np.arange(outputs), count) if 1 < count <= outputs else ())
    ]


def _sample_of(each: MatrixSet) -> Sequence[Matrix]:
    """Return the matrices whose loss is estimated, if there is a choice."""
    return each.matrices[:: -(-len(each.matrices) // _SAMPLED_EXPERTS)] if len(each.schemes) > 1 else ()
