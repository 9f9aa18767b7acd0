// Rounding to a grid and back: plain loops that the compiler vectorises for each instruction set.
#pragma once

#include <cfloat>

#include "../bytes.hpp"
#include "grid.hpp"

namespace weightsmith {
namespace {

// The standard library's own would be shared with code that is compiled for other processors.
inline double lesser(double a, double b) { return b < a ? b : a; }
inline double greater(double a, double b) { return a < b ? b : a; }

constexpr uint64_t kSignBit = uint64_t{1} << 63;

constexpr double power_of_two(int exponent) {
  double power = 1;
  for (; exponent > 0; --exponent) power *= 2;
  for (; exponent < 0; ++exponent) power /= 2;
  return power;
}

template <class T>
struct Native {
  using Word = T;
  static double widen(T value) { return value; }
  static constexpr double kLargest = sizeof(T) == 4 ? FLT_MAX : DBL_MAX;
  static T narrow(double value) { return T(lesser(greater(value, -kLargest), kLargest)); }
};

// A 16-bit float, by way of arithmetic that vectorises and meets no subnormal double.
template <int kMantissaBits>
struct Half {
  using Word = uint16_t;
  static constexpr int kBias = (1 << (14 - kMantissaBits)) - 1, kDropped = 52 - kMantissaBits;
  static constexpr uint64_t kRebias = uint64_t(1023 - kBias) << 52;
  static constexpr double kSmallestNormal = power_of_two(1 - kBias);
  static constexpr double kLargest = power_of_two(kBias) * (2 - power_of_two(-kMantissaBits));

  static double widen(uint16_t word) {
    const uint64_t magnitude = word & 0x7fff;
    const double normal = bit_cast<double>((magnitude << kDropped) + kRebias);
    // Read as if normal, a subnormal is half the smallest normal number plus half of itself.
    const double size = lesser(normal, 2 * normal - kSmallestNormal);
    const uint64_t infinity = uint64_t{0x7ff} << 52, sign = uint64_t{word} << 48 & kSignBit;
    return bit_cast<double>((normal > kLargest ? infinity : bit_cast<uint64_t>(size)) | sign);
  }

  static uint16_t narrow(double value) {
    // Adding a power of two whose last place is the result's makes the processor do the rounding.
    const double size = lesser(bit_cast<double>(bit_cast<uint64_t>(value) & ~kSignBit), kLargest);
    const uint64_t exponent = bit_cast<uint64_t>(greater(size, kSmallestNormal)) >> 52 << 52;
    const uint64_t anchor = exponent + (uint64_t{kDropped} << 52);
    const uint64_t steps = bit_cast<uint64_t>(size + bit_cast<double>(anchor)) - anchor;
    const uint64_t magnitude = ((exponent - bit_cast<uint64_t>(kSmallestNormal)) >> kDropped) + steps;
    return uint16_t(magnitude | (bit_cast<uint64_t>(value) >> 48 & 0x8000));
  }
};

template <class Visit>
auto with_type(FloatType type, Visit visit) {
  if (type == FloatType::kFloat16) return visit(Half<10>{});
  if (type == FloatType::kBFloat16) return visit(Half<7>{});
  if (type == FloatType::kFloat32) return visit(Native<float>{});
  return visit(Native<double>{});
}

// Calls `visit(index, step)` for each value.
template <class Visit>
void for_each_step(size_t count, Grid grid, Visit visit) {
  for (size_t start = 0; start < count; start += grid.row_length) {
    const double row = *grid.rows++;
    const size_t length = count - start < grid.row_length ? count - start : grid.row_length;
    for (size_t column = 0; column < length; ++column) visit(start + column, row * grid.columns[column]);
  }
}

size_t snap_to_grid(const uint8_t* values, FloatType type, size_t count, Grid grid,
                    int32_t* __restrict integers) {
  constexpr double kRounder = 0x1.8p52;  // adding this leaves the nearest integer in the low bits
  return with_type(type, [=](auto format) {
    uint64_t misfits = 0;
    for_each_step(count, grid, [=, &misfits](size_t i, double step) {
      const double place =
          format.widen(load<typename decltype(format)::Word>(values, i)) * grid.divisor / step;
      const double rounded = place + kRounder;
      const bool fits = (rounded >= kRounder - 0x1p31) & (rounded < kRounder + 0x1p31);
      integers[i] = int32_t(bit_cast<uint64_t>(fits ? rounded : kRounder));
      misfits += !fits;
    });
    return size_t(misfits);
  });
}

void read_off_grid(const int32_t* integers, size_t count, Grid grid, FloatType type,
                   uint8_t* __restrict values) {
  with_type(type, [=](auto format) {
    const auto read = [=](auto divide) {
      for_each_step(count, grid, [=](size_t i, double step) {
        store(values, i, format.narrow(divide(integers[i] * step)));
      });
    };
    if (grid.divisor == 1) return read([](double value) { return value; });  // division is the slowest step
    read([=](double value) { return value / grid.divisor; });
  });
}

}  // namespace
}  // namespace weightsmith
