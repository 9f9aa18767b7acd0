// Floats to and from integers on a grid. The arithmetic is float64 with no fused operations, so every machine
// rebuilds the same bits.
#pragma once

#include <cstddef>
#include <cstdint>

namespace weightsmith {

enum class FloatType { kFloat16, kBFloat16, kFloat32, kFloat64 };

constexpr size_t width_of(FloatType type) {
  return type == FloatType::kFloat64 ? 8 : type == FloatType::kFloat32 ? 4 : 2;
}

// A value is (integer * (rows[row] * columns[column])) / divisor. The last row may be short.
struct Grid {
  const double* rows;
  const double* columns;
  size_t row_length;
  double divisor;
};

}  // namespace weightsmith
