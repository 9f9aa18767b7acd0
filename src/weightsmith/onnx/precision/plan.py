"""What is known of a model's layers, and the integers and grids that follow from it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from weightsmith.core.dtypes import Array
from weightsmith.onnx.precision.activations import Grid, Peaks, Site
from weightsmith.onnx.precision.balancing import choose_balance
from weightsmith.onnx.precision.editing import Wiring
from weightsmith.onnx.precision.layers import Layer, Product, site_of
from weightsmith.onnx.precision.placement import activated, carried_values
from weightsmith.onnx.precision.rounding import BLOCK, UNSATURATED, Codes, Form, round_blocks, round_rows
from weightsmith.shrink.statistics import LayerStatistics

# An int32 bias counts steps of input scale times weight scale. This leaves room for a clipped input grid.
_MOST_BIAS_STEPS = 1 << 24


class Plan:
    """Works out each rounding and grid when it is first asked for. `peaks` are empty for weights alone.

    `exact` has the reason for each weight that is to stay as it is.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        layers: Sequence[Layer],
        precision: str,
        exact: Mapping[str, str],
        statistics: Mapping[str, LayerStatistics],
        peaks: Mapping[Site, Peaks] | None,
    ) -> None:
        self.model, self.layers, self.precision, self.exact = model, layers, precision, exact
        self.peaks = peaks or {}
        self._statistics = statistics
        self._wiring = Wiring(model.graph)
        self._codes: dict[tuple[Layer, Form], Codes] = {}
        self._mean_errors: dict[tuple[Layer, Form], Array] = {}
        self._grids: dict[tuple[Site, float], Grid] = {}
        self.ladders = {layer: self._ladder(layer, peaks is not None) for layer in layers}
        self._readers: dict[Site, list[Layer]] = defaultdict(list)
        for layer in layers:
            for product in layer.products if Form.INT8 in self.ladders[layer] else ():
                self._readers[site_of(layer, product)].append(layer)
        carried = self.carried({layer: ladder[0] for layer, ladder in self.ladders.items()})
        self._balances = {
            site: balance
            for site, readers in self._readers.items()
            if site[0] not in carried and not any(layer.is_conv or layer.is_shared for layer in readers)
            if (balance := choose_balance([(layer, self.peaks[site]) for layer in readers], wary=True))
        }
        self.divisors = {site: balance.divisors for site, balance in self._balances.items()}

    def carried(self, forms: Mapping[Layer, Form]) -> dict[str, str]:
        layers = [layer for layer, form in forms.items() if form is Form.INT8]
        return carried_values(self.model.graph, layers, lambda name: (name, 1) in self.peaks)

    def grid(self, site: Site, caution: float) -> Grid:
        """The grid of a value, after it is divided by its `divisors` if it has any."""
        if (site, caution) not in self._grids:
            readers = self._readers.get(site)
            importance = (
                np.sum([_as_shares(each.importance()) for each in readers], axis=0) if readers else None
            )
            if importance is not None and site in self.divisors:
                importance *= self.divisors[site] ** 2
            self._grids[site, caution] = self._balanced(site).grid(importance, caution)
        return self._grids[site, caution]

    def codes(self, layer: Layer, form: Form) -> Codes:
        if (layer, form) not in self._codes:
            self._codes[layer, form] = self._round(layer, form)
        return self._codes[layer, form]

    def bias(self, layer: Layer, product: Product, form: Form) -> Array | None:
        """The product's bias, less the mean error that rounding adds. Only a Conv gains one for this."""
        statistics = self._statistics_of(layer)
        if statistics is None or layer.is_shared or (product.bias is None and not layer.is_conv):
            return product.bias
        if (layer, form) not in self._mean_errors:
            error = self.codes(layer, form).values() - layer.matrices()
            self._mean_errors[layer, form] = np.einsum("goi,gi->go", error, statistics.mean).reshape(-1)
        shift = self._mean_errors[layer, form]
        return (-shift if product.bias is None else product.bias - shift).astype(np.float32)

    def _statistics_of(self, layer: Layer) -> LayerStatistics | None:
        statistics = self._statistics.get(layer.weight)
        return statistics if statistics and layer.products and statistics.layout == layer.layout else None

    def _balanced(self, site: Site) -> Peaks:
        return self._balances[site].of(self.peaks[site]) if site in self._balances else self.peaks[site]

    def _ladder(self, layer: Layer, with_activations: bool) -> tuple[Form, ...]:
        """The forms that the layer can take, narrowest first."""
        if layer.weight in self.exact:
            return (Form.FLOAT,)
        # A table's rows are looked up whole, so they cannot be padded to whole blocks.
        if (
            self.precision == "int4"
            and not layer.is_conv
            and not (layer.lookups and layer.layout.inputs % BLOCK)
        ):
            return Form.INT4, Form.INT8_BLOCKS, Form.FLOAT
        if not with_activations or not layer.products:
            return Form.INT8_WEIGHTS, Form.FLOAT
        sites = [site_of(layer, product) for product in layer.products]
        if layer.is_conv:
            sites += [(activated(product.output, self._wiring), 1) for product in layer.products]
        if not all(site in self.peaks for site in sites):
            return (Form.FLOAT,)
        # A Conv with only its weights in int8 would be slower than in float.
        return (Form.INT8, Form.FLOAT) if layer.is_conv else (Form.INT8, Form.INT8_WEIGHTS, Form.FLOAT)

    def _round(self, layer: Layer, form: Form) -> Codes:
        matrices, statistics = layer.matrices(), self._statistics_of(layer)
        if form.in_blocks:
            return round_blocks(matrices, form.bits, statistics)
        if form is Form.INT8_WEIGHTS:
            return round_rows(matrices, np.iinfo(np.int8).max, statistics)
        least = np.zeros(matrices.shape[:2])
        for product in layer.products:
            if layer.is_conv and product.bias is not None:
                step = float(self._balanced(site_of(layer, product)).full_grid().scale)
                least = np.maximum(least, np.abs(product.bias).reshape(least.shape) / step / _MOST_BIAS_STEPS)
        divisors = self.divisors.get(site_of(layer, layer.products[0]))
        smoothing = None if divisors is None else layer.by_column(divisors)
        return round_rows(matrices, UNSATURATED, statistics, smoothing, least)


def _as_shares(importance: Array) -> Array:
    shares: Array = importance / (importance.sum() or 1)
    return shares
