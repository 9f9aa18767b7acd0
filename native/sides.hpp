// Each value's side information, from the scales of its row and column.
#pragma once

#include "dispatch.hpp"
#include "plan.hpp"

namespace weightsmith {

class Sides {
 public:
  Sides(const Scales& scales, Shape shape)
      : rows_(shape.rows(), int16_t(scales.dead)), columns_(shape.row_length) {
    add(scales.row_dead, 1, rows_);
    add(scales.row_levels, 1 << kDeadBits, rows_);
    add(scales.column_levels, 1 << kDeadBits, columns_);
  }

  void expand(size_t start, size_t count, int16_t* sides) const {
    kernels().expand_sides(rows_.data(), columns_.data(), columns_.size(), start, count, sides);
  }

 private:
  static void add(const Sequence& terms, int32_t unit, std::vector<int16_t>& sums) {
    for (size_t i = 0; i < terms.size(); ++i) sums[i] = int16_t(sums[i] + terms[i] * unit);
  }

  std::vector<int16_t> rows_, columns_;
};

}  // namespace weightsmith
