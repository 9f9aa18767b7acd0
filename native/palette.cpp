#include "palette.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "bytes.hpp"
#include "planner/tables.hpp"

namespace weightsmith {
namespace {

// Numbers values in the order in which they are first seen, and counts them.
class Census {
 public:
  explicit Census(size_t most) : shift_(30 - bit_width(most)), places_(size_t{1} << (32 - shift_)) {}

  uint32_t add(uint32_t value) {
    size_t slot = (value ^ value >> 15) * 0x9e3779b1u >> shift_;
    while (places_[slot] && values[places_[slot] - 1] != value) slot = (slot + 1) & (places_.size() - 1);
    if (!places_[slot]) {
      values.push_back(value);
      counts.push_back(0);
      places_[slot] = uint16_t(values.size());
    }
    ++counts[places_[slot] - 1];
    return places_[slot] - 1;
  }

  std::vector<uint32_t> values, counts;

 private:
  uint32_t shift_;
  std::vector<uint16_t> places_;  // a value's number plus one
};

// Chance matches among a few hundred values tell how many bits it takes to pick one of them out.
bool looks_promising(const Sample& sample, uint32_t top_bit, double bits_per_value) {
  constexpr size_t kProbes = 384, kFewestMatches = 6;
  constexpr double kMargin = 0.9;  // matches understate the entropy of bell-shaped data by about half of this
  Census census(2 * kProbes);
  double probes = 0, present = 0, matches = 0;
  for (size_t i = 0, step = std::max<size_t>(1, sample.size() / kProbes); i < sample.size();
       i += step, ++probes) {
    if ((sample.values[i] & ~top_bit) == 0) continue;  // zeros have symbols of their own anyway
    matches += census.counts[census.add(sample.values[i])] - 1;
    ++present;
  }
  if (matches < kFewestMatches) return false;
  const double bits_each = std::log2(present * (present - 1) / 2 / matches) + kMargin;
  return binary_entropy(present, probes) + present / probes * bits_each < bits_per_value;
}

// Unsigned keys in the values' numeric order.
uint32_t rank_of(uint32_t value, Number::Kind kind, uint32_t top_bit) {
  if (kind == Number::kUnsigned) return value;
  return kind == Number::kFloat && value & top_bit ? ~value & (top_bit - 1) : value ^ top_bit;
}

}  // namespace

std::optional<Palette> find_palette(const Block& block, const Sample& sample, double bits_to_beat) {
  const Shape shape = block.shape;
  const uint32_t top_bit = 1u << (8 * shape.width - 1);
  if (shape.width == 1 || !looks_promising(sample, top_bit, bits_to_beat / shape.count)) return std::nullopt;

  const size_t most =
      std::min(shape.width == 2 ? 256 : kMaxPalette, shape.count / 4);  // indices must be narrower
  Census census(most + 1);
  std::vector<uint16_t> numbers(shape.count);
  with_word(shape.width, [&](auto word) {
    for (size_t i = 0; i < shape.count && census.values.size() <= most; ++i) {
      numbers[i] = uint16_t(census.add(load<decltype(word)>(block.values, i)));
    }
  });
  const size_t size = census.values.size();
  if (size > most) return std::nullopt;
  double bits = size * (8.0 * shape.width + 8);
  for (const uint32_t count : census.counts) bits += count * std::log2(double(shape.count) / count);
  if (1.01 * bits >= bits_to_beat) return std::nullopt;

  std::vector<uint16_t> order(size), index_of(size);
  std::iota(order.begin(), order.end(), 0);
  const auto rank = [&](uint16_t number) {
    return rank_of(census.values[number], block.number.kind, top_bit);
  };
  std::sort(order.begin(), order.end(), [&](uint16_t a, uint16_t b) { return rank(a) < rank(b); });
  Palette palette{{}, std::vector<uint8_t>(shape.count * index_width(size))};
  for (const uint16_t number : order) {
    index_of[number] = uint16_t(palette.values.size());
    palette.values.push_back(census.values[number]);
  }
  with_word(index_width(size), [&, out = palette.indices.data()](auto word) {
    for (size_t i = 0; i < shape.count; ++i) store(out, i, decltype(word)(index_of[numbers[i]]));
  });
  return palette;
}

}  // namespace weightsmith
