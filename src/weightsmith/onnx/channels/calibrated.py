"""Choosing channels by their effect on the output, and refitting the layers that read them."""

import bisect
import math
from collections.abc import Collection, Mapping

import numpy as np
from onnx import TensorProto, numpy_helper

from weightsmith.core.dtypes import Array
from weightsmith.core.progress import announced
from weightsmith.onnx.channels.coupling import AxisUse, Coupling, Cut
from weightsmith.onnx.channels.groups import Group, Grouping, fast_width
from weightsmith.onnx.graph.layers import own_biases
from weightsmith.quant.statistics import LayerStatistics
from weightsmith.shrink.channel_costs import Reading, channel_costs
from weightsmith.shrink.least_squares import LinearFit, narrowed


class CalibratedPruner:
    """Prunes by the statistics of the layers that read channels. It changes no bias among `spared`."""

    def __init__(
        self, coupling: Coupling, statistics: Mapping[str, LayerStatistics], spared: Collection[str]
    ) -> None:
        self._coupling, self._static = coupling, (static := coupling.static)
        self._statistics = statistics
        self._biases = {
            weight: bias for weight, bias in own_biases(static).items() if bias.name not in spared
        }
        # A weight that several layers share has one Hessian for them all, which fits none.
        self._cuts = {
            cut.source: cut
            for cut in coupling.cuts
            if cut.use is AxisUse.READS and cut.source in statistics and static.uses(cut.source) == 1
        }

    def choose(self, grouping: Grouping, share: float, kept: Array) -> Array:
        """Return `kept`, with the channels of every unpinned group chosen again by the statistics."""
        groups = [group for group in grouping.groups if not group.reason]
        costs = np.zeros(len(kept))
        for group in announced("Weighing channels", groups, len(groups)):
            units = np.concatenate(group.pools)
            costs[units] = self._costs(group, units, grouping.unit_of)
        pools = [pool[np.argsort(-costs[pool], kind="stable")] for group in groups for pool in group.pools]
        stays = kept.copy()
        for pool, width in zip(pools, _widths([costs[pool] for pool in pools], share), strict=True):
            stays[pool] = np.arange(len(pool)) < width
        chosen: Array = stays[grouping.unit_of]
        return chosen

    def pin_unknown(self, grouping: Grouping) -> list[str]:
        """Leave whole each group with a reader that cannot be refitted, and return those readers' weights.

        Cutting even one such group by magnitude can ruin a model whose other groups are refitted well.
        """
        cuts = (cut for group in grouping.groups if not group.reason for cut in group.cuts)
        unknown = [cut for cut in cuts if cut.use is AxisUse.READS and cut.source not in self._cuts]
        for cut in unknown:
            self._coupling.pin(
                cut.ids, f"there are no statistics of its own for {cut.source!r}, which reads it"
            )
        return list(dict.fromkeys(cut.source for cut in unknown))

    def refit(self, kept: Array) -> list[str]:
        """Fit each reader to the channels that will stay, in place. Returns the biases corrected."""
        losing = [cut for cut in self._cuts.values() if not kept[cut.ids].all()]
        for cut in announced("Refitting", losing, len(losing)):
            layer = self._layer(cut)
            fitted = layer.refit(_by_input(layer, kept[cut.ids]))
            _store(self._static.tensors[cut.source], layer.statistics.layout.from_matrices(fitted))
            if layer.has_bias:
                stored = self._static.tensors[(bias := self._biases[cut.source]).name]
                _store(stored, bias.moved(numpy_helper.to_array(stored), layer.bias_shift(fitted)))
        return [self._biases[cut.source].name for cut in losing if cut.source in self._biases]

    def _costs(self, group: Group, units: Array, unit_of: Array) -> Array:
        place = np.full(len(unit_of), -1)
        place[units] = np.arange(len(units))
        layers = ((cut, self._layer(cut)) for cut in group.cuts if cut.use is AxisUse.READS)
        readings = [Reading.of(layer, _by_input(layer, place[unit_of[cut.ids]])) for cut, layer in layers]
        return channel_costs(readings, len(units))

    def _layer(self, cut: Cut) -> LinearFit:
        weight = numpy_helper.to_array(self._static.tensors[cut.source])
        return LinearFit.of(weight, self._statistics[cut.source], cut.source in self._biases)


def _by_input(layer: LinearFit, by_channel: Array) -> Array:
    layout = layer.statistics.layout
    # The cut of a grouped ConvTranspose has the channels of every group, which all lose the same places.
    of_one_group = by_channel[: layout.inputs] if layout.transposed else by_channel
    return np.repeat(of_one_group, layout.inputs // len(of_one_group))


def _widths(pools: list[Array], share: float) -> list[int]:
    """Return a fast width for each pool of costs, at the one threshold that removes nearest to `share`."""
    # Estimates hold for small changes, so no pool loses much more than its part.
    most = 1 - (1 - share) ** 2

    def at(price: float) -> list[int]:
        return [fast_width(len(costs), min(most, float(np.mean(costs < price)))) for costs in pools]

    wanted = (1 - share) * sum(map(len, pools))
    prices = [*np.unique(np.concatenate([[0.0], *pools])).tolist(), math.inf]
    index = bisect.bisect_left(prices, True, key=lambda price: sum(at(price)) <= wanted)
    return min(map(at, prices[max(0, index - 1) : index + 1]), key=lambda widths: abs(sum(widths) - wanted))


def _store(tensor: TensorProto, values: Array) -> None:
    before = numpy_helper.to_array(tensor)
    after = narrowed(values, before.dtype).reshape(before.shape)
    tensor.CopyFrom(numpy_helper.from_array(after, tensor.name))
