// The search for a block's scale. Each trial has a lane, in plain loops that the compiler vectorises.
#pragma once

#include <cstdint>
#include <cstring>

#include "block_row.hpp"

namespace weightsmith {
namespace {

#define WEIGHTSMITH_EACH_TRIAL for (size_t t = 0; t < kTrialsAtOnce; ++t)

using Trials = float[kTrialsAtOnce];

inline float clamped(float x, float low, float high) {
  x = x > low ? x : low;
  return x < high ? x : high;
}

// Adding this leaves no bits for a fraction. Unlike nearbyint, that vectorises on any processor.
inline float whole(float x) { return (x + float(3 << 22)) - float(3 << 22); }

inline float stored(float wanted, float unit, Storable storable) {
  const float units = clamped(unit == 0 ? 0 : wanted / unit, storable.low, storable.high);
  const uint32_t dropped = 24 - storable.digits;
  uint32_t bits;
  std::memcpy(&bits, &units, 4);
  bits = (bits + (1u << dropped >> 1)) >> dropped << dropped;
  float shortened;
  std::memcpy(&shortened, &bits, 4);
  return (-4e6f < shortened && shortened < 4e6f ? whole(shortened) : shortened) * unit;
}

struct Tried {
  alignas(64) Trials scales, offsets, costs, levels[kLongestBlock], errors[kLongestBlock];
};

template <bool kHasTable>
void try_scales(const BlockGrid& grid, const BlockRow& row, Tried& __restrict tried) {
  const float low = grid.low, high = grid.high;
  float table[kTableLevels] = {}, middles[kTableLevels] = {};
  for (size_t i = 0; kHasTable && i < kTableLevels; ++i) {
    table[i] = grid.table[i];
    middles[i] = i ? (grid.table[i - 1] + grid.table[i]) / 2 : 0;
  }
  alignas(64) Trials inverses, wanted;
  WEIGHTSMITH_EACH_TRIAL {
    inverses[t] = tried.scales[t] == 0 ? 0 : 1 / tried.scales[t];
    tried.costs[t] = 0;
  }
  for (size_t j = 0; j < row.length; ++j) {
    WEIGHTSMITH_EACH_TRIAL wanted[t] = row.targets[j];
    for (size_t k = 0; row.has_feedback && k < j; ++k) {
      WEIGHTSMITH_EACH_TRIAL wanted[t] += row.share(j, k) * tried.errors[k][t];
    }
    WEIGHTSMITH_EACH_TRIAL {
      const float multiple = (wanted[t] + tried.offsets[t]) * inverses[t];
      float level = kHasTable ? table[0] : whole(clamped(multiple, low, high));
      for (size_t i = 1; kHasTable && i < kTableLevels; ++i) level = multiple > middles[i] ? table[i] : level;
      const float value = level * tried.scales[t] - tried.offsets[t];
      tried.levels[j][t] = level;
      tried.errors[j][t] = row.weights[j] - value;
      tried.costs[t] += row.costs[j] * ((wanted[t] - value) * (wanted[t] - value));
    }
  }
}

void search_row(const BlockGrid& grid, const BlockSearch& search, const BlockRow& row, size_t output) {
  float least = row.targets[0], greatest = least;
  for (size_t j = 1; j < row.length; ++j) {
    least = row.targets[j] < least ? row.targets[j] : least;
    greatest = row.targets[j] > greatest ? row.targets[j] : greatest;
  }
  if (!grid.has_offset) {
    greatest = -least > greatest ? least : greatest;
    least = 0;
  } else if (grid.offset.low == 0 && least > 0) {
    least = 0;
  }
  const float scale_unit = search.scales[output], offset_unit = search.offsets[output];
  Tried tried;
  float best_cost = 0;
  for (size_t first = 0; first < grid.trials; first += kTrialsAtOnce) {
    const float *firsts = grid.firsts + first, *seconds = grid.seconds + first;
    WEIGHTSMITH_EACH_TRIAL {
      const float scale = stored((greatest - least) / (seconds[t] - firsts[t]), scale_unit, grid.scale);
      const float offset = ((firsts[t] + seconds[t]) * scale - (least + greatest)) / 2;
      tried.scales[t] = scale;
      tried.offsets[t] = stored(offset, offset_unit, grid.offset);
    }
    grid.table ? try_scales<true>(grid, row, tried) : try_scales<false>(grid, row, tried);
    size_t best = 0;
    WEIGHTSMITH_EACH_TRIAL best = tried.costs[t] < tried.costs[best] ? t : best;
    if (first && !(tried.costs[best] < best_cost)) continue;
    best_cost = tried.costs[best];
    search.scales[output] = tried.scales[best];
    search.offsets[output] = tried.offsets[best];
    for (size_t j = 0; j < row.length; ++j) {
      search.targets[j * search.outputs + output] = tried.levels[j][best];
      search.errors[j * search.outputs + output] = tried.errors[j][best];
    }
  }
}

void search_scales(const BlockGrid& grid, const BlockSearch& search) {
  BlockRow row(search);
  for (size_t output = 0; output < search.outputs; ++output) {
    row.read(search, output);
    search_row(grid, search, row, output);
  }
}

#undef WEIGHTSMITH_EACH_TRIAL

}  // namespace
}  // namespace weightsmith
