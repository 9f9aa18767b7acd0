// A plan: all that the header of an entropy-coded block says.
#pragma once

#include <vector>

#include "bits.hpp"
#include "block.hpp"
#include "kernels/kernels.hpp"

namespace weightsmith {

using Sequence = std::vector<int32_t>;

// Their sum, above the dead bits, fits the 16 bits of side information.
constexpr int32_t kMaxRowLevel = 767, kMaxColumnLevel = 255;
constexpr int32_t kMaxRoot = 1023;

// Two mantissa bits in the bin save 0.06 bits a value on bell-shaped data, and a third under 0.005.
constexpr uint32_t kMantissaBitsInBin = 2;

// An empty sequence stands for zeros.
struct Scales {
  Sequence row_levels, column_levels;
  uint32_t dead = 0;  // low bits that are zero in every value
  Sequence row_dead;  // and how many more in each row

  bool has_levels() const { return !row_levels.empty() || !column_levels.empty(); }
  bool varies() const { return has_levels() || !row_dead.empty(); }
};

struct Plan {
  Model model;
  uint32_t lanes_log2;
  Scales scales;
  // For each context, a number for each symbol whose square is in proportion to the symbol's frequency.
  std::vector<Sequence> roots;
};

// For floats with their raw bits apart. Its scales have levels alone.
struct ApartPlan {
  Apart apart;
  uint32_t lanes_log2;
  int32_t origin;
  Scales scales;
  Sequence frequencies;
};

// The bits that an optional sequence takes in a header.
size_t sequence_bits(const Sequence& values);
size_t scales_bits(const Scales& scales);
size_t roots_bits(const Sequence& roots);

// At most this many bytes, with the slack that BitWriter needs.
size_t plan_room(Shape shape);

void write_plan(const Plan& plan, BitWriter& out);
void write_plan(const ApartPlan& plan, BitWriter& out);

// These check everything that the kernels rely on. They throw Corrupt.
Plan read_plan(BitReader& in, ModelKind kind, Shape shape);
ApartPlan read_apart_plan(BitReader& in, Shape shape);

}  // namespace weightsmith
