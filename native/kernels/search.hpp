// Rounding one block of inputs in every row, under the best of many scales. quant/schemes has the method.
#pragma once

#include <cstddef>

namespace weightsmith {

constexpr size_t kLongestBlock = 128;
constexpr size_t kTrialsAtOnce = 32;
constexpr size_t kTableLevels = 16;
constexpr size_t kLongestEntry = 8, kMostEntries = 1024;
constexpr size_t kShelves = 16;  // into which entries are sorted by length
constexpr size_t kLongestCodedBlock = 32;
constexpr size_t kCodebookScales = 16;  // the odd multiples of a unit

// What a scale or an offset can be stored as: from `low` to `high` times a unit, in `digits` significant
// bits.
struct Storable {
  float low, high;
  int digits;
};

// A weight is a level times its block's scale, less its block's offset.
struct BlockGrid {
  float low, high;     // the ends of the levels
  const float* table;  // kTableLevels of them, or null if they are all the integers between
  bool has_offset;
  Storable scale, offset;
  // Each trial names the levels that two anchors are to fall on. With an offset, those are the block's least
  // and greatest weights. Without, they are zero and the weight that is furthest from it.
  const float *firsts, *seconds;
  size_t trials;  // a multiple of kTrialsAtOnce
};

// A run of weights is one of the entries, with a sign for each weight, times its block's scale.
struct Codebook {
  const float* entries;  // magnitudes, as [count / kShelves, length, kShelves]
  size_t length, count;  // the first is kLongestEntry, or half of that
  bool has_parity;       // every kLongestEntry weights have an even number of minus signs
};

struct BlockSearch {
  float* targets;           // [inputs, outputs]: the values wanted, which turn into their levels
  float* errors;            // [inputs, outputs]: the weights, which turn into their errors
  float *scales, *offsets;  // [outputs]: the units, which turn into the values chosen
  const float* costs;       // [inputs]: of a unit of squared error
  const float* shares;      // row j has the share that j takes of each earlier error; null for no feedback
  size_t inputs, outputs, share_stride;
};

}  // namespace weightsmith
