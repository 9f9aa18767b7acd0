"""What is known of a model's layers, and the integers and grids that follow from it."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import onnx

from weightsmith.core.dtypes import Array
from weightsmith.onnx.graph.index import GraphIndex
from weightsmith.onnx.graph.layers import Layer, Product
from weightsmith.onnx.precision.activations import Carried, Peaks, Range, Site, site_of
from weightsmith.onnx.precision.balance import choose_balance
from weightsmith.onnx.precision.placement import activated, carried_values
from weightsmith.onnx.precision.precisions import BLOCK, Precision, scheme_of
from weightsmith.onnx.precision.report import Float32Node
from weightsmith.onnx.precision.request import Request
from weightsmith.onnx.precision.symmetric import OperatorCoverage
from weightsmith.quant.round import RoundingPlan
from weightsmith.quant.schemes.scheme import Quantized
from weightsmith.quant.statistics import LayerStatistics
from weightsmith.storage.spill import Spill

# An int32 bias counts steps of input scale times weight scale. This leaves room for a clipped input grid.
_MOST_BIAS_STEPS = 1 << 24


# What is given a precision: a layer, or in symmetric int8 also a value between nodes, by its name.
Part: TypeAlias = Layer | str


class Plan:
    """Works out each rounding and grid when it is first asked for. `peaks` are empty for weights alone."""

    def __init__(
        self,
        model: onnx.ModelProto,
        layers: Sequence[Layer],
        request: Request,
        statistics: Mapping[str, LayerStatistics],
        peaks: Mapping[Site, Peaks] | None,
    ) -> None:
        self.model, self.layers, self.peaks = model, layers, peaks or {}
        self.precision, self.exact, self.symmetric = request.precision, request.exact, request.symmetric
        self._statistics = statistics
        self._index = GraphIndex(model.graph)
        self._coverage = OperatorCoverage(model, layers, request) if request.symmetric else None
        self._codes: dict[tuple[Layer, Precision], Quantized] = {}
        self._plans: dict[Layer, Callable[[], RoundingPlan]] = {}
        self._spill = Spill()
        self._mean_errors: dict[tuple[Layer, Precision], Array] = {}
        self._grids: dict[tuple[Site, float], Range] = {}
        self.precisions: dict[Part, tuple[Precision, ...]] = {
            each: self._precisions_for(each, peaks is not None) for each in layers
        }
        self.lowest = {layer: precisions[0] for layer, precisions in self.precisions.items()}
        self._readers: dict[Site, list[Layer]] = defaultdict(list)
        for layer in layers:
            for product in layer.products if Precision.INT8 in self.precisions[layer] else ():
                self._readers[site_of(layer, product)].append(layer)
        carried = self.carried(self.lowest)
        self.values = [name for name, (site, _) in carried.items() if site[0] == name and self.symmetric]
        for name in self.values:
            self.precisions[name], self.lowest[name] = (Precision.INT8, Precision.FLOAT), Precision.INT8
        self._balances = {
            site: balance
            for site, readers in self._readers.items()
            if (site[0] not in carried or (self._coverage and self._coverage.is_made_in_float(site[0])))
            and not any(layer.is_conv or layer.is_shared for layer in readers)
            if (balance := choose_balance([(layer, self.peaks[site]) for layer in readers], wary=True))
        }
        self.divisors = {site: balance.divisors for site, balance in self._balances.items()}

    def carried(self, precisions: Mapping[Part, Precision]) -> dict[str, Carried]:
        if self._coverage:
            return self._coverage.carried(*self._in_int8(precisions, self._coverage))
        layers = [layer for layer in self.layers if precisions[layer] is Precision.INT8]
        return carried_values(self._index, layers, lambda name: (name, 1) in self.peaks)

    def float32_nodes(self, precisions: Mapping[Part, Precision]) -> list[Float32Node]:
        coverage = self._coverage
        return coverage.float32_nodes(*self._in_int8(precisions, coverage)) if coverage else []

    def grid(self, site: Site, clip_cost: float) -> Range:
        """Return the grid of a value, after it is divided by its `divisors` if it has any."""
        if (site, clip_cost) not in self._grids:
            readers = self._readers.get(site)
            importance = (
                np.sum([_as_shares(each.importance()) for each in readers], axis=0) if readers else None
            )
            if importance is not None and site in self.divisors:
                importance *= self.divisors[site] ** 2
            self._grids[site, clip_cost] = self._balanced(site).grid(importance, clip_cost)
        return self._grids[site, clip_cost]

    def grid_of(self, carried: Carried, clip_cost: float) -> Range:
        grid = self.grid(carried.site, clip_cost)
        return Range(np.float32(grid.scale * carried.factor), grid.zero_point)

    def codes(self, layer: Layer, precision: Precision) -> Quantized:
        if (layer, precision) not in self._codes:
            self._codes[layer, precision] = self._round(layer, precision)
        return self._codes[layer, precision]

    def values_of(self, layer: Layer, precision: Precision) -> Array:
        """Return the rounded weights as they act on the layer's own input, before any division of that."""
        return self.codes(layer, precision).values() / self._gains(layer, precision)

    def bias(self, layer: Layer, product: Product, precision: Precision) -> Array | None:
        """Return the product's bias, less the mean error that rounding adds. Only a Conv gains one."""
        statistics = self.statistics_of(layer)
        has_place = not layer.is_transposed_conv and (layer.is_conv or product.bias is not None)
        if statistics is None or layer.is_shared or not has_place:
            return product.bias
        if (layer, precision) not in self._mean_errors:
            error = self.values_of(layer, precision) - layer.matrices()
            self._mean_errors[layer, precision] = np.einsum("goi,gi->go", error, statistics.mean).reshape(-1)
        shift = self._mean_errors[layer, precision]
        return (-shift if product.bias is None else product.bias - shift).astype(np.float32)

    def uncalibrated(self, precisions: Mapping[Part, Precision]) -> list[Layer]:
        rounded = (layer for layer in self.layers if precisions[layer] is not Precision.FLOAT)
        return [each for each in rounded if not (each.products and each.weight in self._statistics)]

    def statistics_of(self, layer: Layer) -> LayerStatistics | None:
        statistics = self._statistics.get(layer.weight)
        return statistics if statistics and layer.products and statistics.layout == layer.layout else None

    def _in_int8(
        self, precisions: Mapping[Part, Precision], coverage: OperatorCoverage
    ) -> tuple[set[Layer], Callable[[str], bool]]:
        return (
            {layer for layer in self.layers if precisions[layer] is Precision.INT8},
            lambda name: coverage.site_of(name) in self.peaks and precisions.get(name) is not Precision.FLOAT,
        )

    def _balanced(self, site: Site) -> Peaks:
        return self._balances[site].of(self.peaks[site]) if site in self._balances else self.peaks[site]

    def _precisions_for(self, layer: Layer, with_activations: bool) -> tuple[Precision, ...]:
        """Return the precisions that the layer can take, lowest first."""
        if layer.weight in self.exact:
            return (Precision.FLOAT,)
        # A table's rows are looked up whole, so they cannot be padded to whole blocks.
        fits_blocks = not (layer.is_conv or layer.others) and not (
            layer.lookups and layer.layout.inputs % BLOCK
        )
        if self.precision == "int4" and fits_blocks:
            return Precision.INT4, Precision.INT8_BLOCKS, Precision.FLOAT
        if not with_activations or not layer.products or (layer.is_transposed_conv and not self.symmetric):
            return Precision.INT8_WEIGHTS, Precision.FLOAT
        sites = [site_of(layer, product) for product in layer.products]
        if layer.is_conv and not self.symmetric:
            sites += [(activated(product.output, self._index), 1) for product in layer.products]
        if not all(site in self.peaks for site in sites):
            return (Precision.FLOAT,)
        # In onnxruntime, a Conv with only its weights in int8 would be slower than in float.
        if layer.is_conv and not self.symmetric:
            return Precision.INT8, Precision.FLOAT
        return Precision.INT8, Precision.INT8_WEIGHTS, Precision.FLOAT

    def _gains(self, layer: Layer, precision: Precision) -> Array | float:
        """Return what the weights of each input are multiplied by, as that input is divided by it."""
        divisors = (
            self.divisors.get(site_of(layer, layer.products[0])) if precision is Precision.INT8 else None
        )
        return 1 if divisors is None else layer.by_column(divisors)

    def _round(self, layer: Layer, precision: Precision) -> Quantized:
        matrices, scheme = layer.matrices(), scheme_of(precision, self.symmetric)
        # A layer's precisions all have the same groups, so one plan serves them.
        if layer in self._plans:
            plan = self._plans[layer]()
        else:
            plan = RoundingPlan.of(matrices, [scheme], self.statistics_of(layer))
            self._plans[layer] = self._spill.keep_object(plan)
        if scheme.group_size:
            return plan.round(matrices, scheme)
        least, gains = _shared_peaks(layer, matrices) / scheme.high, self._gains(layer, precision)
        for product in layer.products if precision is Precision.INT8 else ():
            if layer.is_conv and product.bias is not None and not layer.is_transposed_conv:
                step = float(self._balanced(site_of(layer, product)).full_grid().scale)
                least = np.maximum(least, np.abs(product.bias).reshape(least.shape) / step / _MOST_BIAS_STEPS)
        return plan.round_by(
            matrices,
            lambda rows, targets: scheme.round_rows(targets, plan.feedback, gains, least[:, rows, None]),
            gains,
        )


def _shared_peaks(layer: Layer, matrices: Array) -> Array:
    """Return the largest weight of the rows that must share a scale, or zero, as [groups, outputs]."""
    groups, outputs, _ = matrices.shape
    scales = layer.layout.shape[layer.output_axis]
    if scales == groups * outputs:
        return np.zeros((groups, outputs))
    peaks = np.abs(matrices).reshape(groups, scales, -1).max(axis=(0, 2)).astype(np.float64)
    return np.broadcast_to(np.repeat(peaks, outputs // scales), (groups, outputs))


def _as_shares(importance: Array) -> Array:
    shares: Array = importance / (importance.sum() or 1)
    return shares
