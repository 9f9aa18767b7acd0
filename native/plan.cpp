#include "plan.hpp"

#include <algorithm>
#include <numeric>

namespace weightsmith {
namespace {

constexpr unsigned kOrderBits = 2, kMaxLanesLog2 = 8;
constexpr int64_t kMaxOrigin = 1 << 30;

bool is_delta(ModelKind kind) { return kind == ModelKind::kFloatDelta || kind == ModelKind::kIntegerDelta; }
uint32_t halves(ModelKind kind) {
  return kind == ModelKind::kSkewed || kind == ModelKind::kFloatDelta ? 2 : 1;
}

struct Order {
  unsigned order;
  size_t bits;
};

Order best_order(const Sequence& values) {
  size_t bits[1 << kOrderBits] = {};
  for (const int32_t value : values) {
    for (unsigned order = 0; order < std::size(bits); ++order)
      bits[order] += golomb_length(fold_sign(value), order);
  }
  const size_t* best = std::min_element(std::begin(bits), std::end(bits));
  return {unsigned(best - bits), kOrderBits + *best};
}

Sequence differences(Sequence values) {
  std::adjacent_difference(values.begin(), values.end(), values.begin());
  return values;
}

void write_sequence(const Sequence& values, BitWriter& out) {
  const unsigned order = best_order(values).order;
  out.put(order, kOrderBits);
  for (const int32_t value : values) out.put_signed(value, order);
}

void write_optional(const Sequence& values, BitWriter& out) {
  out.put(!values.empty(), 1);
  if (!values.empty()) write_sequence(values, out);
}

void write_levels(const Scales& scales, BitWriter& out) {
  write_optional(scales.row_levels, out);
  write_optional(scales.column_levels, out);
}

void write_roots(const Sequence& roots, BitWriter& out) {
  out.put_unsigned(roots.size() - 1);
  write_sequence(differences(roots), out);
}

uint32_t read_unsigned(BitReader& in, uint64_t most) {
  const uint64_t value = in.get_unsigned();
  require(value <= most, "a parameter is out of range");
  return uint32_t(value);
}

int32_t read_signed(BitReader& in, unsigned order, int64_t least, int64_t most) {
  const int64_t value = in.get_signed(order);
  require(least <= value && value <= most, "a parameter is out of range");
  return int32_t(value);
}

Sequence read_sequence(BitReader& in, size_t count, int32_t least, int32_t most) {
  const unsigned order = unsigned(in.get(kOrderBits));
  Sequence values(count);
  for (int32_t& value : values) value = read_signed(in, order, least, most);
  return values;
}

Sequence read_optional(BitReader& in, size_t count, int32_t least, int32_t most) {
  return in.get(1) ? read_sequence(in, count, least, most) : Sequence{};
}

void read_levels(BitReader& in, Shape shape, Scales& scales) {
  scales.row_levels = read_optional(in, shape.rows(), -kMaxRowLevel, kMaxRowLevel);
  scales.column_levels = read_optional(in, shape.row_length, -kMaxColumnLevel, kMaxColumnLevel);
}

Sequence read_roots(BitReader& in, uint32_t symbols) {
  Sequence roots = read_sequence(in, 1 + read_unsigned(in, symbols - 1), -kMaxRoot, kMaxRoot);
  std::partial_sum(roots.begin(), roots.end(), roots.begin());
  for (const int32_t root : roots) require(0 <= root && root <= kMaxRoot, "a frequency is out of range");
  require(roots[kEscape] > 0, "a table has no escape");
  return roots;
}

Model read_model(BitReader& in, ModelKind kind, uint32_t bits) {
  Model m{};
  m.kind = kind;
  m.bits = bits;
  m.contexts = 1;
  m.bins = read_unsigned(in, (kMaxSymbols - kFirstBin) / halves(kind));
  m.origin = read_signed(in, 0, -kMaxOrigin, kMaxOrigin);
  if (kind == ModelKind::kMagnitude) {
    m.sign_bits = uint32_t(in.get(1));
  } else if (is_delta(kind)) {
    m.precision = read_unsigned(in, 3);
    m.context_shift = read_unsigned(in, 7);
    m.contexts = 1 + read_unsigned(in, kMaxContexts - 1);
    require(m.bins <= (33 - m.precision) << m.precision, "a difference is wider than 32 bits");
    m.uses_base = kind == ModelKind::kFloatDelta || in.get(1);
  }
  if (kind != ModelKind::kIntegerDelta) {
    m.shift = read_unsigned(in, bits - 1);
  } else if (!m.uses_base) {
    m.centre = read_unsigned(in, ~0u >> (32 - bits));
  }
  return m;
}

void write_model(const Model& m, BitWriter& out) {
  out.put_unsigned(m.bins);
  out.put_signed(m.origin);
  if (m.kind == ModelKind::kMagnitude) {
    out.put(m.sign_bits, 1);
  } else if (is_delta(m.kind)) {
    out.put_unsigned(m.precision);
    out.put_unsigned(m.context_shift);
    out.put_unsigned(m.contexts - 1);
    if (m.kind == ModelKind::kIntegerDelta) out.put(m.uses_base, 1);
  }
  if (m.kind != ModelKind::kIntegerDelta) {
    out.put_unsigned(m.shift);
  } else if (!m.uses_base) {
    out.put_unsigned(m.centre);
  }
}

}  // namespace

size_t sequence_bits(const Sequence& values) { return 1 + (values.empty() ? 0 : best_order(values).bits); }

size_t scales_bits(const Scales& scales) {
  return sequence_bits(scales.row_dead) + sequence_bits(scales.row_levels) +
         sequence_bits(scales.column_levels);
}

size_t roots_bits(const Sequence& roots) {
  return golomb_length(roots.size() - 1, 0) + best_order(differences(roots)).bits;
}

size_t plan_room(Shape shape) {
  const size_t numbers = 2 * shape.rows() + shape.row_length + kMaxContexts * (kMaxSymbols + 1);
  return 64 + 3 * numbers;  // no number in a sequence takes over 23 bits
}

void write_plan(const Plan& plan, BitWriter& out) {
  out.put_unsigned(plan.lanes_log2);
  write_model(plan.model, out);
  out.put_unsigned(plan.scales.dead);
  write_optional(plan.scales.row_dead, out);
  write_levels(plan.scales, out);
  for (const Sequence& roots : plan.roots) write_roots(roots, out);
}

void write_plan(const ApartPlan& plan, BitWriter& out) {
  out.put_unsigned(plan.lanes_log2);
  out.put_signed(plan.origin);
  out.put_unsigned(plan.apart.shift);
  out.put_unsigned(plan.apart.dead);
  write_levels(plan.scales, out);
  write_roots(plan.frequencies, out);
}

Plan read_plan(BitReader& in, ModelKind kind, Shape shape) {
  Plan plan;
  plan.lanes_log2 = read_unsigned(in, kMaxLanesLog2);
  const Model& m = plan.model = read_model(in, kind, uint32_t(8 * shape.width));
  Scales& scales = plan.scales;
  scales.dead = read_unsigned(in, m.shift);
  scales.row_dead = read_optional(in, shape.rows(), 0, int32_t(m.shift - scales.dead));
  read_levels(in, shape, scales);
  const uint32_t symbols = kFirstBin + m.bins * halves(kind);
  for (uint32_t context = 0; context < m.contexts; ++context) plan.roots.push_back(read_roots(in, symbols));
  return plan;
}

ApartPlan read_apart_plan(BitReader& in, Shape shape) {
  ApartPlan plan;
  Apart& apart = plan.apart;
  plan.lanes_log2 = read_unsigned(in, kMaxLanesLog2);
  plan.origin = read_signed(in, 0, -kMaxOrigin, kMaxOrigin);
  apart.bits = uint32_t(8 * shape.width);
  apart.shift = read_unsigned(in, apart.bits - 2);
  apart.dead = read_unsigned(in, apart.shift);
  require(plan.lanes_log2 >= kFewestByteLanesLog2 && apart.shift + 16 >= apart.bits,
          "a parameter is out of range");
  read_levels(in, shape, plan.scales);
  const Sequence& frequencies = plan.frequencies = read_roots(in, kByteSymbols);
  const auto [least, most] = std::minmax_element(frequencies.begin(), frequencies.end());
  require(*least > 0 && *most <= kMaxByteFrequency &&
              std::accumulate(frequencies.begin(), frequencies.end(), 0u) == kByteSlots,
          "a frequency is out of range");
  apart.symbols = uint32_t(frequencies.size());
  return plan;
}

}  // namespace weightsmith
