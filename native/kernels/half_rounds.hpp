// The rounds of rounds.hpp for the commonest case under AVX2: magnitudes whose bins have one width.
//
// Each state is held as two 16-bit halves, so an instruction serves 16 lanes. AVX2 cannot shift those by
// counts of their own, which is why the width must be one. Zeros and escapes are blended in where they occur.
#pragma once

#include "halves.hpp"

namespace weightsmith {
namespace {

// These pick for each lane by its kind of symbol. Nearly all vectors are of the first.
struct AllBinned {
  Words pick(Words binned, Words, Words) const { return binned; }
};

struct Mixed {
  SignedWords escapes, zeros;

  Words pick(Words binned, Words escape, Words zero) const {
    return choose(zeros, zero, choose(escapes, escape, binned));
  }
};

// `Value` is uint16_t or uint32_t. A bin lies in a value's top 16 bits.
template <class Value>
class HalfRounds {
  static constexpr bool kIsWide = sizeof(Value) == 4;
  static constexpr size_t kMost = kMaxLanes / kWords;

 public:
  HalfRounds(const Model& m, int dead)
      : dead_(dead),
        sign_bits_(m.sign_bits),
        bin_shift_(m.shift - 16 * kIsWide),
        low_width_(smaller(m.shift + m.sign_bits - dead, 16u)),
        high_width_(m.shift + m.sign_bits - dead - low_width_),
        bins_(m.bins),
        origin_(m.origin),
        below_bin_((1u << m.shift) - 1) {}

  uint8_t* encode(Lookup lookup, Tile<const uint8_t> tile, Lanes lanes, uint8_t* top) const {
    const HalfRounds self = *this;  // a copy, which stores through byte pointers cannot alias
    const size_t vectors = lanes.count / kWords;
    Halves x[kMost], entries[kMost], raws[kMost];
    Words symbols[kMost];
    Wholes found[kMost];
    for (size_t v = 0; v < vectors; ++v) x[v] = Halves::of(Wholes::at(lanes.states + v * kWords));

    for (size_t start = tile.count; start > 0;) {
      start -= lanes.count;
      for (size_t v = 0; v < vectors; ++v) {
        symbols[v] = self.symbols_at(tile, start + v * kWords);
        look_up(lookup, symbols[v], found[v]);
      }
      const auto with_kinds = [&](size_t v, auto run) {
        // A symbol that the table lacks has the escape's entry, the only one that starts at 0.
        const SignedWords escapes = entries[v].high == 0, shared = as_signed(symbols[v]) < int16_t(kFirstBin);
        return any_of(escapes | shared) ? run(Mixed{escapes, shared & ~escapes}) : run(AllBinned{});
      };
      for (size_t v = 0; v < vectors; ++v) {
        entries[v] = Halves::of(found[v]);
        with_kinds(v, [&](auto kinds) {
          raws[v] = self.raw_at(tile, start + v * kWords, kinds);
          if constexpr (kIsWide) {
            put_raw(x[v], raws[v].high, self.high_width_, kinds, top);
          } else {
            put_raw(x[v], raws[v].low, self.low_width_, kinds, top);
          }
        });
      }
      for (size_t v = 0; v < vectors * kIsWide; ++v) {
        with_kinds(v, [&](auto kinds) { put_raw(x[v], raws[v].low, self.low_width_, kinds, top); });
      }
      for (size_t v = 0; v < vectors; ++v) put_symbol(x[v], entries[v].high, entries[v].low, top);
    }
    for (size_t v = 0; v < vectors; ++v) x[v].wholes().write(lanes.states + v * kWords);
    return top;
  }

  const uint8_t* decode(Lookup lookup, Tile<uint8_t> tile, Lanes lanes, const uint8_t* top) const {
    const HalfRounds self = *this;
    const size_t vectors = lanes.count / kWords;
    Halves x[kMost];
    Words symbols[kMost], low_raws[kMost];
    Wholes found[kMost];
    for (size_t v = 0; v < vectors; ++v) x[v] = Halves::of(Wholes::at(lanes.states + v * kWords));

    const auto with_kinds = [&](size_t v, auto run) {
      const SignedWords shared = as_signed(symbols[v]) < int16_t(kFirstBin), escapes = symbols[v] == 0;
      return any_of(shared) ? run(Mixed{escapes, shared & ~escapes}) : run(AllBinned{});
    };
    // The words are a stack, so each phase takes them from the last lane down. A phase's refill waits for the
    // next loop: by then its addresses are known, and the processor need not wait for them.
    uint32_t wanting[kMost];
    for (size_t v = 0; v < vectors; ++v) look_up(lookup, x[v].low & splat<Words>(kSlots - 1), found[v]);
    for (size_t start = 0; start < tile.count; start += lanes.count) {
      for (size_t v = vectors; v-- > 0;) {
        symbols[v] = take_symbol(x[v], Halves::of(found[v]));
        wanting[v] = bits_of(x[v].high == 0);
      }
      for (size_t v = vectors * kIsWide; v-- > 0;) {
        Halves state = refilled(x[v], wanting[v], top);
        with_kinds(v, [&](auto kinds) { low_raws[v] = take_raw(state, self.low_width_, kinds); });
        x[v] = state;
        wanting[v] = bits_of(state.high == 0);
      }
      for (size_t v = vectors; v-- > 0;) {
        Halves state = refilled(x[v], wanting[v], top);
        with_kinds(v, [&](auto kinds) {
          const Words last = take_raw(state, kIsWide ? self.high_width_ : self.low_width_, kinds);
          self.write_values(tile, start + v * kWords, symbols[v], {kIsWide ? low_raws[v] : last, last},
                            kinds);
        });
        x[v] = state;
        wanting[v] = bits_of(state.high == 0);
      }
      for (size_t v = vectors; v-- > 0;) {
        x[v] = refilled(x[v], wanting[v], top);
        look_up(lookup, x[v].low & splat<Words>(kSlots - 1), found[v]);
      }
    }
    for (size_t v = 0; v < vectors; ++v) x[v].wholes().write(lanes.states + v * kWords);
    return top;
  }

 private:
  // For values of 16 bits, both halves are the whole.
  static Halves values_at(const uint8_t* values, size_t index) {
    if constexpr (kIsWide) return Halves::of(Wholes::at(values + 4 * index));
    return {load<Words>(values + 2 * index), load<Words>(values + 2 * index)};
  }

  Words first_bins(const int16_t* sides) const {
    return Given<Words>{{}, load<Words>(reinterpret_cast<const uint8_t*>(sides))}.level() + origin_;
  }

  // As `tokenize` with Magnitude, this and the next.
  Words symbols_at(Tile<const uint8_t> tile, size_t index) const {
    const Halves value = values_at(tile.values, index);
    const Words size = value.high & splat<Words>(0xffff >> sign_bits_);
    const Words bin = shift_right(size, bin_shift_) - first_bins(tile.sides + index);
    const SignedWords is_zero = (value.high << 1 | (kIsWide ? value.low : Words{})) == 0;
    const Words symbol = ~as_unsigned(bin >= bins_) & (bin + uint16_t{kFirstBin});
    return choose(is_zero, (value.high >> 15) + uint16_t{kZero}, symbol);
  }

  template <class Kinds>
  Halves raw_at(Tile<const uint8_t> tile, size_t index, Kinds kinds) const {
    const Halves value = values_at(tile.values, index);
    Halves raw{shift_left(shift_right(value.low & uint16_t(below_bin_), dead_), sign_bits_), {}};
    if constexpr (kIsWide) {
      const auto [first, second] = Wholes::at(tile.values + 4 * index);
      raw = Halves::of(
          {(first & below_bin_) >> dead_ << sign_bits_, (second & below_bin_) >> dead_ << sign_bits_});
    }
    raw.low |= shift_right(value.high, 16 - sign_bits_);
    return {kinds.pick(raw.low, value.low, Words{}), kinds.pick(raw.high, value.high, Words{})};
  }

  // As `rebuild` with Magnitude.
  template <class Kinds>
  void write_values(Tile<uint8_t> tile, size_t index, Words symbol, Halves raw, Kinds kinds) const {
    const Words bin = symbol - uint16_t{kFirstBin} + first_bins(tile.sides + index);
    const Words above = shift_left(bin, bin_shift_) | shift_left(raw.low, 16 - sign_bits_);
    const Words zero = symbol >> 1 << 15;
    if constexpr (kIsWide) {
      const auto [first, second] = raw.wholes();
      const Halves below = Halves::of({first >> sign_bits_ << dead_, second >> sign_bits_ << dead_});
      const Halves value{kinds.pick(below.low, raw.low, Words{}),
                         kinds.pick(above | below.high, raw.high, zero)};
      value.wholes().write(tile.values + 4 * index);
    } else {
      const Words below = shift_left(shift_right(raw.low, sign_bits_), dead_);
      store(tile.values + 2 * index, 0, kinds.pick(above | below, raw.low, zero));
    }
  }

  // `width` is that of the bins. An escape has 16 bits, and a zero none.
  template <class Kinds>
  static void put_raw(Halves& x, Words raw, int width, Kinds kinds, uint8_t*& top) {
    spill(x, kinds.pick(shift_right(x.high, 16 - width), x.high, Words{}) != 0, top);
    x = {kinds.pick(shift_left(x.low, width), Words{}, x.low) | raw,
         kinds.pick(shift_left(x.high, width) | shift_right(x.low, 16 - width), x.low, x.high)};
  }

  template <class Kinds>
  static Words take_raw(Halves& x, int width, Kinds kinds) {
    const Words raw = kinds.pick(x.low & splat<Words>((1 << width) - 1), x.low, Words{});
    x = {kinds.pick(shift_right(x.low, width) | shift_left(x.high, 16 - width), x.high, x.low),
         kinds.pick(shift_right(x.high, width), Words{}, x.high)};
    return raw;
  }

  static Words take_symbol(Halves& x, Halves entry) {
    constexpr uint16_t kRest = 16 - kSlotBits, kMask = kSlots - 1;
    const Words frequency = ((entry.high << kRest & kMask) | entry.low >> kSlotBits) + 1;
    const Halves q{x.low >> kSlotBits | x.high << kRest, x.high >> kSlotBits};
    const Words carried = Words(_mm256_mulhi_epu16(__m256i(q.low), __m256i(frequency)));
    x = Halves{q.low * frequency, q.high * frequency + carried}.plus(entry.low & kMask);
    return entry.high >> 8;
  }

  static void put_symbol(Halves& x, Words start, Words frequency, uint8_t*& top) {
    constexpr uint16_t kRest = 16 - kSlotBits;
    spill(x, as_signed(x.high >> kRest) >= as_signed(frequency), top);
    const Wholes dividend = x.wholes(), divisor = Halves{frequency, {}}.wholes();
    const Halves q = Halves::of({estimate_quotient(dividend.first, divisor.first),
                                 estimate_quotient(dividend.second, divisor.second)});
    const Words rest = x.low - q.low * frequency;
    const SignedWords is_short = as_signed(rest) >= as_signed(frequency);
    const Words slot = start + rest + (as_unsigned(is_short) & (uint16_t{kSlots} - frequency));
    x = Halves{q.low << kSlotBits, q.high << kSlotBits | q.low >> kRest}.plus(slot);
  }

  int dead_, sign_bits_, bin_shift_, low_width_, high_width_;
  uint16_t bins_, origin_;
  uint32_t below_bin_;
};

}  // namespace
}  // namespace weightsmith
