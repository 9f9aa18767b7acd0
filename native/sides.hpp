// Each value's side information, from the scales of its row and column.
#pragma once

#include "dispatch.hpp"
#include "plan.hpp"

namespace weightsmith {

class Sides {
 public:
  Sides(const Scales& scales, Shape shape) : Sides(scales, shape, scales.dead, 1 << kDeadBits) {}

  // Each value's level plus `origin`, for scales with no dead bits by row.
  static Sides of_origins(const Scales& scales, int32_t origin, Shape shape) {
    return {scales, shape, origin, 1};
  }

  void expand(size_t start, size_t count, int16_t* sides) const {
    kernels().expand_sides(rows_.data(), columns_.data(), columns_.size(), start, count, sides);
  }

 private:
  Sides(const Scales& scales, Shape shape, int32_t constant, int32_t level_unit)
      : rows_(shape.rows(), int16_t(constant)), columns_(shape.row_length) {
    add(scales.row_dead, 1, rows_);
    add(scales.row_levels, level_unit, rows_);
    add(scales.column_levels, level_unit, columns_);
  }

  static void add(const Sequence& terms, int32_t unit, std::vector<int16_t>& sums) {
    for (size_t i = 0; i < terms.size(); ++i) sums[i] = int16_t(sums[i] + terms[i] * unit);
  }

  std::vector<int16_t> rows_, columns_;
};

}  // namespace weightsmith
