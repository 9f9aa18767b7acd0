// Floats to symbols and raw bits, and back.
//
// A run of values of B bits is cut into B rows, and the raw bits of a column fill whole words of B bits. So
// all the values of a row have theirs at the same place in a word, and no bit moves between lanes.
#pragma once

#include "models.hpp"

namespace weightsmith {
namespace {

// One value at a time, with the moves to and from memory that `Isa` has for a vector.
template <class Value>
struct OneValue {
  using V = Value;

  static void narrow(uint8_t, uint8_t* data, V value) { *data = uint8_t(value); }
  static V sides(const int16_t* sides) { return V(*sides); }
  static V bins(const uint8_t* symbols, const int16_t* origins) { return V(*symbols + *origins); }
};

// Where a value's bits lie. Its field is its sign and then its raw mantissa, at the top of a word.
template <class Value>
struct Fields {
  static constexpr int kBits = 8 * sizeof(Value);
  static constexpr Value kSign = Value(1) << (kBits - 1), kMagnitude = kSign - 1;

  explicit Fields(Apart apart)
      : width(int(field_bits(apart))),
        shift(int(apart.shift)),
        gap(kBits - 1 - shift),
        mantissa(Value((1u << apart.shift) - (1u << apart.dead))) {}

  // Calls `visit(isa, straddles, index, word, next, place)` for each vector of a row, and each value left
  // over. Their fields start `place` bits below the top of the words at `word`, and may end in those at
  // `next`.
  template <class Isa, class Visit>
  void for_each(size_t count, Visit visit) const {
    constexpr size_t kLanes = sizeof(typename Isa::V) / sizeof(Value), kTurn = kLanes > 1 ? 4 * kLanes : 1;
    const size_t columns = (count + kBits - 1) / kBits;
    for (size_t start = 0, bit = 0; start < count; start += columns, bit += width) {
      const size_t length = smaller(columns, count - start), first = bit / kBits * columns;
      const auto walk = [&, place = int(bit % kBits)](auto straddles) {
        const auto at = [&](auto isa, size_t i) {
          visit(isa, straddles, start + i, first + i, first + columns + i, place);
        };
        size_t i = 0;
        for (; i < length / kTurn * kTurn; i += kTurn) {
          for (size_t lane = 0; lane < kTurn; lane += kLanes) at(Isa{}, i + lane);
        }
        for (; kTurn > 1 && i < length; ++i) at(OneValue<Value>{}, i);
      };
      bit % kBits + width > kBits ? walk(std::true_type{}) : walk(std::false_type{});
    }
  }

  int width, shift, gap;  // the gap lies between the sign and the raw mantissa of a value
  Value mantissa;
};

template <class Isa, class Value>
void split_values(Apart apart, const uint8_t* values, Run<uint8_t> run) {
  constexpr size_t kSize = sizeof(Value);
  const Fields<Value> f(apart);
  const Value symbols = Value(apart.symbols);
  std::memset(run.raws, 0, raw_bytes(apart, run.count));
  const auto split = [=](auto isa, auto straddles, size_t index, size_t word, size_t next, int place) {
    using V = typename decltype(isa)::V;
    const V value = load<V>(values + kSize * index);
    const V symbol = V(((value & f.kMagnitude) >> f.shift) - isa.sides(run.origins + index));
    isa.narrow(uint8_t{}, run.symbols + index, symbol < symbols ? symbol : V{});
    const V field = V((value & f.kSign) | (value & f.mantissa) << f.gap);
    store(run.raws + kSize * word, 0, V(load<V>(run.raws + kSize * word) | field >> place));
    if constexpr (straddles) store(run.raws + kSize * next, 0, V(field << (f.kBits - place)));
  };
  f.template for_each<Isa>(run.count, split);
}

template <class Isa, class Value>
void join_values(Apart apart, Run<const uint8_t> run, uint8_t* values) {
  constexpr size_t kSize = sizeof(Value);
  const Fields<Value> f(apart);
  const Value raw = f.kSign | f.mantissa;
  const auto join = [=](auto isa, auto straddles, size_t index, size_t word, size_t next, int place) {
    using V = typename decltype(isa)::V;
    V field = V(load<V>(run.raws + kSize * word) << place);
    if constexpr (straddles) field |= load<V>(run.raws + kSize * next) >> (f.kBits - place);
    const V bin = isa.bins(run.symbols + index, run.origins + index);
    // Shifting with the sign leaves a copy of it on top.
    store(values + kSize * index, 0, V(bin << f.shift ^ (V(as_signed(field) >> f.gap) & raw)));
  };
  f.template for_each<Isa>(run.count, join);
}

// `Narrow` and `Wide` move vectors of 16 and of 32 bits.
template <class Narrow, class Wide>
void split_run(Apart apart, const uint8_t* values, Run<uint8_t> run) {
  (apart.bits == 16 ? split_values<Narrow, uint16_t> : split_values<Wide, uint32_t>)(apart, values, run);
}

template <class Narrow, class Wide>
void join_run(Apart apart, Run<const uint8_t> run, uint8_t* values) {
  (apart.bits == 16 ? join_values<Narrow, uint16_t> : join_values<Wide, uint32_t>)(apart, run, values);
}

}  // namespace
}  // namespace weightsmith
