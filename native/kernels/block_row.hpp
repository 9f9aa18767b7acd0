// One row's part of a block, as the searches take it.
#pragma once

#include "search.hpp"

namespace weightsmith {
namespace {

struct BlockRow {
  explicit BlockRow(const BlockSearch& search) : length(search.inputs), has_feedback(search.shares != nullptr) {
    for (size_t j = 0; j < length; ++j) {
      costs[j] = search.costs[j];
      for (size_t k = 0; k < j; ++k) {
        shares[j * (j - 1) / 2 + k] = has_feedback ? search.shares[j * search.share_stride + k] : 0;
      }
    }
  }

  void read(const BlockSearch& search, size_t output) {
    for (size_t j = 0; j < length; ++j) {
      targets[j] = search.targets[j * search.outputs + output];
      weights[j] = search.errors[j * search.outputs + output];
    }
  }

  float share(size_t taker, size_t earlier) const { return shares[taker * (taker - 1) / 2 + earlier]; }

  size_t length;
  bool has_feedback;
  float weights[kLongestBlock], targets[kLongestBlock], costs[kLongestBlock];
  float shares[kLongestBlock * (kLongestBlock - 1) / 2];  // the lower triangle, row by row
};

}  // namespace
}  // namespace weightsmith
