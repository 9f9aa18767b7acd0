// The rounds of rounds.hpp for the commonest case under AVX2 and NEON: magnitudes whose bins have one width.
//
// Each state is held as two 16-bit halves, so an instruction serves twice the lanes. AVX2 cannot shift those
// by counts of their own, which is why the width must be one. Zeros and escapes are blended in where they
// occur.
#pragma once

#ifdef __AVX2__
#include "avx2_halves.hpp"
#else
#include "neon_halves.hpp"
#endif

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

// `Value` is an unsigned type of up to 32 bits. A bin lies in its top 16. A byte is held in the top of a
// word.
template <class Value>
class HalfRounds {
  static constexpr bool kIsWide = sizeof(Value) == 4;
  static constexpr int kPadding = sizeof(Value) == 1 ? 8 : 0, kEscapeWidth = 16 - kPadding;
  static constexpr size_t kMost = kMaxLanes / kWords;

 public:
  HalfRounds(const Model& m, int dead)
      : dead_(dead + kPadding),
        sign_bits_(m.sign_bits),
        bin_shift_(m.shift + kPadding - 16 * kIsWide),
        low_width_(smaller(m.shift + m.sign_bits - dead, 16u)),
        high_width_(m.shift + m.sign_bits - dead - low_width_),
        bins_(m.bins),
        origin_(m.origin),
        below_bin_((1u << (m.shift + kPadding)) - 1) {}

  uint8_t* encode(Lookup lookup, Tile<const uint8_t> tile, Lanes lanes, uint8_t* top) const {
    const HalfRounds self = *this;  // a copy, which stores through byte pointers cannot alias
    const size_t vectors = lanes.count / kWords;
    Halves x[kMost], entries[kMost], raws[kMost];
    Words symbols[kMost];
    for (size_t v = 0; v < vectors; ++v) x[v] = Halves::of(Wholes::at(lanes.states + v * kWords));

    for (size_t start = tile.count; start > 0;) {
      start -= lanes.count;
      for (size_t v = 0; v < vectors; ++v) symbols[v] = self.symbols_at(tile, start + v * kWords);
      for (size_t v = 0; v < vectors; ++v) entries[v] = Halves::of(look_up(lookup, symbols[v]));
      const auto with_kinds = [&](size_t v, auto run) {
        // A symbol that the table lacks has the escape's entry, the only one that starts at 0.
        const SignedWords escapes = entries[v].high == 0, shared = as_signed(symbols[v]) < int16_t(kFirstBin);
        return any_of(escapes | shared) ? run(Mixed{escapes, shared & ~escapes}) : run(AllBinned{});
      };
      for (size_t v = 0; v < vectors; ++v) {
        if (!kIsWide && self.low_width_ == 0 && !any_of(entries[v].high == 0)) continue;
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
    if constexpr (!kIsWide) {
      if (low_width_ == 0) return decode_rounds<true>(lookup, tile, lanes, top);
    }
    return decode_rounds<false>(lookup, tile, lanes, top);
  }

 private:
  // Bare values have no raw bits unless they are escaped, so most rounds end with their symbols.
  template <bool kIsBare>
  const uint8_t* decode_rounds(Lookup lookup, Tile<uint8_t> tile, Lanes lanes, const uint8_t* top) const {
    const HalfRounds self = *this;
    const size_t vectors = lanes.count / kWords;
    Halves x[kMost], raws[kMost];
    Words slots[kMost], symbols[kMost];
    uint32_t wanting[kMost];
    for (size_t v = 0; v < vectors; ++v) {
      x[v] = Halves::of(Wholes::at(lanes.states + v * kWords));
      slots[v] = x[v].low & splat<Words>(kSlots - 1);
    }

    // The words are a stack, so each phase takes them from the last lane down. The loops are short, and each
    // uses only what an earlier one left, so that the processor overlaps their turns and seldom waits.
    const auto phase = [&](auto step) {
      WEIGHTSMITH_UNROLL(2)
      for (size_t v = 0; v < vectors; ++v) {
        const auto [low, high] = step(v, Halves{x[v].low, x[v].high});
        x[v] = {low, high};
        wanting[v] = bits_of(high == 0);
      }
      WEIGHTSMITH_UNROLL(2)
      for (size_t v = vectors - 1; v < vectors; --v) {
        const auto [low, high] = refilled(x[v], wanting[v], top);
        x[v] = {low, high};
        slots[v] = low & splat<Words>(kSlots - 1);
      }
    };
    const auto with_kinds = [&](size_t v, auto run) {
      const SignedWords shared = as_signed(symbols[v]) < int16_t(kFirstBin), escapes = symbols[v] == 0;
      return any_of(shared) ? run(Mixed{escapes, shared & ~escapes}) : run(AllBinned{});
    };
    const auto take_raws = [&](Words Halves::* half, int width) {
      phase([&](size_t v, Halves state) {
        with_kinds(v, [&](auto kinds) { raws[v].*half = take_raw(state, width, kinds); });
        return state;
      });
    };
    for (size_t start = 0; start < tile.count; start += lanes.count) {
      Words least = ~Words{};
      phase([&](size_t v, Halves state) {
        const Halves entry = Halves::of(look_up(lookup, slots[v]));
        const Words symbol = symbols[v] = middle<kSlotBits>(entry) & 0xff;
        least = smaller(least, symbol);
        if (kIsBare) self.write_values(tile, start + v * kWords, symbol, Halves{}, AllBinned{});
        return without_symbol(state, entry);
      });
      if (kIsBare && !any_of(as_signed(least) < int16_t(kFirstBin))) continue;
      const bool has_raws = !kIsBare || any_of(least == 0);
      if (has_raws) take_raws(&Halves::low, self.low_width_);
      if (kIsWide) take_raws(&Halves::high, self.high_width_);
      for (size_t v = 0; v < vectors; ++v) {
        const Halves raw{has_raws ? raws[v].low : Words{}, kIsWide ? raws[v].high : Words{}};
        with_kinds(v,
                   [&](auto kinds) { self.write_values(tile, start + v * kWords, symbols[v], raw, kinds); });
      }
    }
    for (size_t v = 0; v < vectors; ++v) x[v].wholes().write(lanes.states + v * kWords);
    return top;
  }

  // For values of up to 16 bits, both halves are the whole.
  static Halves values_at(const uint8_t* values, size_t index) {
    if constexpr (kIsWide) return Halves::of(Wholes::at(values + 4 * index));
    const Words value = kPadding ? widened(values + index) << kPadding : load<Words>(values + 2 * index);
    return {value, value};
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
    return {kinds.pick(raw.low, value.low >> kPadding, Words{}), kinds.pick(raw.high, value.high, Words{})};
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
      const Words value = kinds.pick(above | below, raw.low << kPadding, zero);
      kPadding ? store_narrowed(tile.values + index, value >> kPadding)
               : store(tile.values + 2 * index, 0, value);
    }
  }

  // `width` is that of the bins. An escape has all the bits of a half or a byte, and a zero none.
  template <class Kinds>
  static void put_raw(Halves& x, Words raw, int width, Kinds kinds, uint8_t*& top) {
    const auto lost = [&](int count) { return shift_right(x.high, 16 - count); };
    spill(x, kinds.pick(lost(width), lost(kEscapeWidth), Words{}) != 0, top);
    const auto raised = [&](int count) {
      return Halves{shift_left(x.low, count), shift_left(x.high, count) | shift_right(x.low, 16 - count)};
    };
    const Halves binned = raised(width), escaped = raised(kEscapeWidth);
    x = {kinds.pick(binned.low, escaped.low, x.low) | raw, kinds.pick(binned.high, escaped.high, x.high)};
  }

  template <class Kinds>
  static Words take_raw(Halves& x, int width, Kinds kinds) {
    const auto lowest = [&](int count) { return x.low & splat<Words>((1 << count) - 1); };
    const Words raw = kinds.pick(lowest(width), lowest(kEscapeWidth), Words{});
    const auto lowered = [&](int count) {
      return Halves{shift_right(x.low, count) | shift_left(x.high, 16 - count), shift_right(x.high, count)};
    };
    const Halves binned = lowered(width), escaped = lowered(kEscapeWidth);
    x = {kinds.pick(binned.low, escaped.low, x.low), kinds.pick(binned.high, escaped.high, x.high)};
    return raw;
  }

  // `frequency * (x >> 12) + offset`. The share of the low half is under 16 frequencies, so it fits a word.
  static Halves without_symbol(Halves x, Halves entry) {
    const Words scaled = (entry.high | 15) + 1;  // 16 times the frequency
    const Words low_share = (scaled >> 4) * (x.low >> kSlotBits) + (entry.low & splat<Words>(kSlots - 1));
    return product_plus(scaled, x.high, low_share);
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
    x = plus({q.low << kSlotBits, q.high << kSlotBits | q.low >> kRest}, slot);
  }

  int dead_, sign_bits_, bin_shift_, low_width_, high_width_;
  uint16_t bins_, origin_;
  uint32_t below_bin_;
};

// Calls `run` with the HalfRounds that suit the tile, or if none do, `otherwise`.
template <class Byte, class Run, class Otherwise>
auto with_halves(const Model& m, Tile<Byte> tile, Lanes lanes, Run run, Otherwise otherwise) {
  const bool has_bins_on_top = m.bits < 32 || m.shift >= 16;
  if (m.kind != ModelKind::kMagnitude || !has_bins_on_top || lanes.count % kWords) return otherwise();
  uint16_t changes = 0;
  for (size_t i = 0; i < tile.count * tile.dead_may_vary; ++i) changes |= tile.sides[i] ^ tile.sides[0];
  if (Given<uint32_t>{0, changes}.dead()) return otherwise();
  const int dead = Given<uint32_t>{0, uint32_t(tile.sides[0])}.dead();
  return with_word(m.bits / 8, [&](auto value) { return run(HalfRounds<decltype(value)>(m, dead)); });
}

template <class Isa>
uint8_t* encode_any(const Model& model, Lookup lookup, Tile<const uint8_t> tile, Lanes lanes, uint8_t* top) {
  return with_halves(
      model, tile, lanes, [&](auto rounds) { return rounds.encode(lookup, tile, lanes, top); },
      [&] { return encode<Isa>(model, lookup, tile, lanes, top); });
}

template <class Isa>
const uint8_t* decode_any(const Model& model, Lookup lookup, Tile<uint8_t> tile, Lanes lanes,
                          const uint8_t* top) {
  const auto whole = [&] { return decode<Isa>(model, lookup, tile, lanes, top); };
  if (frequency_in(lookup[0]) == kSlots) return whole();  // 16 times that does not fit a word
  return with_halves(
      model, tile, lanes, [&](auto rounds) { return rounds.decode(lookup, tile, lanes, top); }, whole);
}

}  // namespace
}  // namespace weightsmith
