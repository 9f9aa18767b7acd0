// Interleaved rANS in which everything is a byte: the slots, the frequencies, and each half of a state.
//
// An instruction so serves as many lanes as a vector has bytes. A table is two registers, and looking it up
// is the byte shuffle that every vector unit has. portable.cpp does the same one lane at a time.
#pragma once

#include "apart.hpp"

namespace weightsmith {
namespace {

// 16-bit numbers, a byte of each in either vector.
struct Pair {
  Bytes low, high;
};

template <class Isa>
struct Column {
  explicit Column(const ByteTable::Column& column)
      : even(Isa::repeated(column[0])), odd(Isa::repeated(column[1])) {}

  Bytes at(Bytes half, SignedBytes is_odd) const {
    return is_odd ? Isa::pick(odd, half) : Isa::pick(even, half);
  }

  Bytes even, odd;
};

struct Found {
  Bytes symbol, frequency, offset;
};

// Finds the symbols of slots by a binary search.
template <class Isa>
class Search {
 public:
  explicit Search(const ByteTable& table) : frequencies_(table.frequencies), befores_(table.befores) {}

  Found at(Bytes slot) const {
    slot ^= 0x80;  // since AVX2 orders only signed bytes
    const auto is_past = [&](Bytes before) { return SignedBytes(slot) > SignedBytes(before); };
    Bytes half{};
    for (uint8_t step = kByteSymbols / 4; step > 0; step /= 2) {
      const Bytes probe = half | step;
      half = is_past(Isa::pick(befores_.even, probe)) ? probe : half;
    }
    const SignedBytes is_odd = is_past(Isa::pick(befores_.odd, half));
    return {half + half - Bytes(is_odd), frequencies_.at(half, is_odd), slot + ~befores_.at(half, is_odd)};
  }

 private:
  Column<Isa> frequencies_, befores_;
};

class States {
 public:
  explicit States(ByteLanes lanes) : vectors(lanes.count / sizeof(Bytes)), lanes_(lanes) {
    for (size_t v = 0; v < vectors; ++v) {
      lows[v] = load<Bytes>(lanes.states, v);
      highs[v] = load<Bytes>(lanes.states + lanes.count, v);
    }
  }

  ~States() {
    for (size_t v = 0; v < vectors; ++v) {
      store(lanes_.states, v, lows[v]);
      store(lanes_.states + lanes_.count, v, highs[v]);
    }
  }

  const size_t vectors;
  Bytes lows[kMaxLanes / sizeof(Bytes)], highs[kMaxLanes / sizeof(Bytes)];

 private:
  const ByteLanes lanes_;
};

template <class Isa>
uint8_t* encode_symbols(const ByteTable& table, const uint8_t* symbols, size_t count, ByteLanes lanes,
                        uint8_t* top) {
  const Column<Isa> frequencies(table.frequencies), starts(table.starts);
  const Column<Isa> reciprocal_lows(table.reciprocal_lows), reciprocal_highs(table.reciprocal_highs);
  States x(lanes);
  for (const uint8_t* round = symbols + count; round > symbols;) {
    round -= lanes.count;
    for (size_t v = 0; v < x.vectors; ++v) {
      const Bytes symbol = load<Bytes>(round, v), half = symbol >> 1;
      const SignedBytes is_odd = (symbol & 1) != 0;
      const Bytes frequency = frequencies.at(half, is_odd);
      const Pair state = Isa::spilled({x.lows[v], x.highs[v]}, frequency, top);
      // The quotient is right or one short, so the rest is under two frequencies, and fits a byte.
      const Bytes quotient =
          Isa::high_product(state, {reciprocal_lows.at(half, is_odd), reciprocal_highs.at(half, is_odd)});
      const Bytes rest = state.low - Isa::low_product(quotient, frequency);
      const Bytes remainder = smaller(rest, Bytes(rest - frequency));
      x.lows[v] = remainder + starts.at(half, is_odd);
      x.highs[v] = remainder == rest ? quotient : quotient + 1;
    }
  }
  return top;
}

template <class Isa>
const uint8_t* decode_symbols(const ByteTable& table, uint8_t* symbols, size_t count, ByteLanes lanes,
                              const uint8_t* top) {
  const typename Isa::Finder finder(table);
  States x(lanes);
  for (uint8_t* round = symbols; round < symbols + count; round += lanes.count) {
    for (size_t v = 0; v < x.vectors; ++v) {
      const Found found = finder.at(x.lows[v]);
      store(round, v, found.symbol);
      const auto [low, high] = Isa::product_plus(x.highs[v], found.frequency, found.offset);
      x.lows[v] = low;
      x.highs[v] = high;
    }
    for (size_t v = x.vectors; v-- > 0;) {
      const auto [low, high] = Isa::refilled({x.lows[v], x.highs[v]}, top);
      x.lows[v] = low;
      x.highs[v] = high;
    }
  }
  return top;
}

// Escapes fall at random, about one in 64 values. A few places are written unasked, so few branches go
// astray.
template <class Isa>
size_t find_escapes(const uint8_t* symbols, size_t count, uint16_t* places) {
  constexpr size_t kUnasked = 3;
  uint16_t* end = places;
  for (size_t start = 0; start < count; start += 64) {
    uint64_t marks = Isa::zeros_among_64(symbols + start);
    uint16_t* next = end;
    end += __builtin_popcountll(marks);
    do {
      for (size_t i = 0; i < kUnasked; ++i, marks &= marks - 1) {
        *next++ = uint16_t(start + Isa::lowest_bit(marks));
      }
    } while (next < end);
  }
  return end - places;
}

// `Isa` has the moves of bytes and of 16-bit words, and `Wide` those of 32 bits.
template <class Isa, class Wide>
constexpr ApartKernels kApartKernels = {split_run<Isa, Wide>, join_run<Isa, Wide>, find_escapes<Isa>,
                                        encode_symbols<Isa>, decode_symbols<Isa>};

}  // namespace
}  // namespace weightsmith
