// Floats to and from integers on a grid. The arithmetic is float64 with no fused operations, so every machine
// rebuilds the same bits.
#pragma once

#include <cstddef>
#include <cstdint>

namespace weightsmith {

enum class FloatType { kFloat16, kBFloat16, kFloat32, kFloat64 };

constexpr size_t width_of(FloatType type) { return type == FloatType::kFloat64 ? 8 : type == FloatType::kFloat32 ? 4 : 2; }

// A value is (integer * (rows[row] * columns[column])) / divisor. The last row may be short.
struct Grid {
  const double* rows;
  const double* columns;
  size_t row_length;
  double divisor;
};

// To the nearest point, ties to even. What is not finite, or is beyond 32 bits, becomes 0.
// Returns how many values did.
size_t snap_to_grid(const uint8_t* values, FloatType type, size_t count, Grid grid, int32_t* integers);

// Rounded once to the type, ties to even, and never past its largest finite value.
void read_off_grid(const int32_t* integers, size_t count, Grid grid, FloatType type, uint8_t* values);

}  // namespace weightsmith
