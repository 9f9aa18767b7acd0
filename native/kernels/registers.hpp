// The rounds of rounds.hpp for the commonest case: magnitudes with few symbols, under AVX-512.
//
// Each state is held as two 16-bit halves, so an instruction serves 32 lanes. The table fits in registers,
// and a binary search of it is faster than a gather.
#pragma once

#include <immintrin.h>

#include "rounds.hpp"

namespace weightsmith {
namespace {

constexpr size_t kWords = 32;

// Unlike the operators, these give zero for a count of 16.
inline Words shift_left(Words w, Words count) { return Words(_mm512_sllv_epi16(__m512i(w), __m512i(count))); }
inline Words shift_right(Words w, Words count) {
  return Words(_mm512_srlv_epi16(__m512i(w), __m512i(count)));
}

// Entry `index` of the 64 words in `first` and `second`.
template <class V>
Words pick(V first, V second, Words index) {
  return Words(_mm512_permutex2var_epi16(__m512i(first), __m512i(index), __m512i(second)));
}

constexpr Words kCounting = {0,  1,  2,  3,  4,  5,  6,  7,  8,  9,  10, 11, 12, 13, 14, 15,
                             16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31};

// 32 numbers of 32 bits.
struct Halves {
  Words low, high;

  static Halves of(Vector first, Vector second) {
    return {pick(first, second, 2 * kCounting), pick(first, second, 2 * kCounting + 1)};
  }

  // The first sixteen, or the second.
  Vector whole(size_t part) const {
    return Vector(pick(low, high, (kCounting >> 1 | (kCounting & 1) << 5) + splat<Words>(16 * part)));
  }
};

struct RegisterTable {
  // Symbols that the table lacks have the escape's entry, which starts at 0.
  explicit RegisterTable(const uint32_t* entries) {
    for (size_t part = 0; part < 2; ++part) {
      const auto* bytes = reinterpret_cast<const uint8_t*>(entries + part * kWords);
      const Halves halves = Halves::of(load<Vector>(bytes, 0), load<Vector>(bytes, 1));
      frequencies[part] = halves.low;
      starts[part] = halves.high;
    }
  }

  Words frequency(Words symbol) const { return pick(frequencies[0], frequencies[1], symbol); }
  Words start(Words symbol) const { return pick(starts[0], starts[1], symbol); }

  // For `find`, a symbol that is lacking must start where the next does.
  RegisterTable searchable() const {
    uint16_t filled[kFewSymbols];
    std::memcpy(filled, starts, sizeof filled);
    for (uint16_t symbol = kFewSymbols - 1, next = kSlots; symbol > kEscape; --symbol) {
      next = filled[symbol] = filled[symbol] ? filled[symbol] : next;
    }
    RegisterTable table = *this;
    std::memcpy(table.starts, filled, sizeof filled);
    return table;
  }

  Words frequencies[2], starts[2];
};

// `Value` is an unsigned type of up to 32 bits, and there are `kVectors * kWords` lanes.
template <class Value, size_t kVectors>
class RegisterRounds {
  static constexpr bool kIsWide = sizeof(Value) == 4;
  static constexpr uint16_t kBits = 8 * sizeof(Value);

 public:
  static uint8_t* encode(const Model& model, Lookup lookup, Tile<const uint8_t> tile, Lanes lanes,
                         uint8_t* top) {
    const Model m = with_known_bits(model);
    const RegisterTable table(lookup);
    Halves x[kVectors];
    load_states(lanes, x);

    for (size_t start = tile.count; start > 0;) {
      start -= kVectors * kWords;
      Words symbols[kVectors], widths[kVectors];
      Halves raws[kVectors];
      WEIGHTSMITH_UNROLL(8)
      for (size_t v = 0; v < kVectors; ++v) {
        const size_t index = start + v * kWords;
        if constexpr (kIsWide) {
          split_wide(m, table, tile, index, symbols[v], widths[v], raws[v]);
          put_raw(x[v], raws[v].high, at_least_zero(widths[v] - 16), top);
          widths[v] = smaller(widths[v], splat<Words>(16));
        } else {
          const Words value = load_narrow(tile.values, index);
          const Token<Words> token = tokenize(Magnitude<Words>(m), value, given_at(tile.sides + index));
          const auto escaped = table.start(symbols[v] = token.symbol) == 0;
          put_raw(x[v], escaped ? value : token.raw, escaped ? splat<Words>(kBits) : token.width, top);
        }
      }
      if constexpr (kIsWide) {
        WEIGHTSMITH_UNROLL(8)
        for (size_t v = 0; v < kVectors; ++v) put_raw(x[v], raws[v].low, widths[v], top);
      }
      WEIGHTSMITH_UNROLL(8)
      for (size_t v = 0; v < kVectors; ++v)
        put_symbol(x[v], table.start(symbols[v]), table.frequency(symbols[v]), top);
    }
    store_states(x, lanes);
    return top;
  }

  static const uint8_t* decode(const Model& model, Lookup lookup, Tile<uint8_t> tile, Lanes lanes,
                               const uint8_t* top) {
    const Model m = with_known_bits(model);
    const Magnitude<Words> rule(m);
    const RegisterTable table = RegisterTable(lookup).searchable();
    Halves x[kVectors];
    load_states(lanes, x);

    for (size_t start = 0; start < tile.count; start += kVectors * kWords) {
      Words symbols[kVectors], widths[kVectors], low_raws[kVectors];
      find_symbols(table, x, symbols);
      WEIGHTSMITH_UNROLL(8)
      for (size_t v = kVectors - 1; v < kVectors; --v)
        take_symbol(x[v], table.start(symbols[v]), table.frequency(symbols[v]), top);
      WEIGHTSMITH_UNROLL(8)
      for (size_t v = kVectors - 1; v < kVectors; --v) {
        const size_t index = start + v * kWords;
        const Given<Words> given = given_at(tile.sides + index);
        widths[v] = raw_width(rule, symbols[v], given, kBits);
        low_raws[v] = get_raw(x[v], kIsWide ? smaller(widths[v], splat<Words>(16)) : widths[v], top);
        if constexpr (!kIsWide)
          store_narrow(tile.values, index, rebuild(rule, symbols[v], low_raws[v], given, kBits));
      }
      if constexpr (kIsWide) {
        WEIGHTSMITH_UNROLL(8)
        for (size_t v = kVectors - 1; v < kVectors; --v) {
          const Halves raw{low_raws[v], get_raw(x[v], at_least_zero(widths[v] - 16), top)};
          join_wide(m, {symbols[v], Words{}}, raw, tile, start + v * kWords);
        }
      }
    }
    store_states(x, lanes);
    return top;
  }

 private:
  // A copy, which stores through byte pointers cannot alias, and whose width the compiler knows.
  static Model with_known_bits(Model m) {
    m.bits = kBits;
    return m;
  }

  static Words load_narrow(const uint8_t* values, size_t index) {
    if constexpr (kBits == 8) return Words(_mm512_cvtepu8_epi16(load<__m256i>(values + index)));
    return load<Words>(values + 2 * index);
  }

  static void store_narrow(uint8_t* values, size_t index, Words words) {
    kBits == 8 ? store(values + index, 0, _mm512_cvtepi16_epi8(__m512i(words)))
               : store(values + 2 * index, 0, words);
  }

  static Given<Words> given_at(const int16_t* sides) {
    return {Words{}, load<Words>(reinterpret_cast<const uint8_t*>(sides))};
  }

  static Given<Vector> wide_given_at(const int16_t* sides) {
    return {Vector{}, Vector(_mm512_cvtepi16_epi32(load<__m256i>(reinterpret_cast<const uint8_t*>(sides))))};
  }

  static void load_states(Lanes lanes, Halves* x) {
    const auto* bytes = reinterpret_cast<const uint8_t*>(lanes.states);
    for (size_t v = 0; v < kVectors; ++v)
      x[v] = Halves::of(load<Vector>(bytes, 2 * v), load<Vector>(bytes, 2 * v + 1));
  }

  static void store_states(const Halves* x, Lanes lanes) {
    for (size_t i = 0; i < 2 * kVectors; ++i)
      store(reinterpret_cast<uint8_t*>(lanes.states), i, x[i / 2].whole(i % 2));
  }

  static void split_wide(const Model& m, const RegisterTable& table, Tile<const uint8_t> tile, size_t index,
                         Words& symbol, Words& width, Halves& raw) {
    const Vector values[2] = {load<Vector>(tile.values + 4 * index, 0),
                              load<Vector>(tile.values + 4 * index, 1)};
    const Token<Vector> first = tokenize(Magnitude<Vector>(m), values[0], wide_given_at(tile.sides + index));
    const Token<Vector> second =
        tokenize(Magnitude<Vector>(m), values[1], wide_given_at(tile.sides + index + 16));
    symbol = Halves::of(first.symbol, second.symbol).low;
    const auto escaped = table.start(symbol) == 0;
    const Halves binned = Halves::of(first.raw, second.raw), whole = Halves::of(values[0], values[1]);
    raw = {escaped ? whole.low : binned.low, escaped ? whole.high : binned.high};
    width = escaped ? splat<Words>(kBits) : Halves::of(first.width, second.width).low;
  }

  static void join_wide(const Model& m, Halves symbols, Halves raw, Tile<uint8_t> tile, size_t index) {
    for (size_t part = 0; part < 2; ++part) {
      const Given<Vector> given = wide_given_at(tile.sides + index + 16 * part);
      store(tile.values + 4 * index, part,
            rebuild(Magnitude<Vector>(m), symbols.whole(part), raw.whole(part), given, kBits));
    }
  }

  // Step by step across all the vectors, so that the processor finds independent work close together.
  static void find_symbols(const RegisterTable& table, const Halves* x, Words* symbols) {
    Words slots[kVectors];
    WEIGHTSMITH_UNROLL(8)
    for (size_t v = 0; v < kVectors; ++v) {
      slots[v] = x[v].low & splat<Words>(kSlots - 1);
      symbols[v] = Words{};
    }
    WEIGHTSMITH_UNROLL(8)
    for (uint16_t step = kFewSymbols / 2; step > 0; step /= 2) {
      WEIGHTSMITH_UNROLL(8)
      for (size_t v = 0; v < kVectors; ++v) {
        const Words probe = symbols[v] | step;
        symbols[v] = table.start(probe) <= slots[v] ? probe : symbols[v];
      }
    }
  }

  // Compressing and expanding happen in registers: their forms that touch memory are microcoded on Zen 4.
  static void spill(Halves& x, __mmask32 full, uint8_t*& top) {
    store(top, 0, _mm512_mask_compress_epi16(__m512i(x.low), full, __m512i(x.low)));
    top += 2 * _mm_popcnt_u64(_cvtmask32_u32(full));
    x = {Words(_mm512_mask_mov_epi16(__m512i(x.low), full, __m512i(x.high))),
         Words(_mm512_mask_mov_epi16(__m512i(x.high), full, __m512i{}))};
  }

  static void refill(Halves& x, const uint8_t*& top) {
    const __mmask32 low = _mm512_testn_epi16_mask(__m512i(x.high), __m512i(x.high));
    top -= 2 * _mm_popcnt_u64(_cvtmask32_u32(low));
    __m512i words = load<__m512i>(top);
    asm("" : "+v"(words));  // or the compiler folds the load in
    x = {Words(_mm512_mask_expand_epi16(__m512i(x.low), low, words)),
         Words(_mm512_mask_mov_epi16(__m512i(x.high), low, __m512i(x.low)))};
  }

  static bool any(Words w) { return _mm512_test_epi16_mask(__m512i(w), __m512i(w)) != 0; }

  static void put_raw(Halves& x, Words raw, Words width, uint8_t*& top) {
    if (!any(width)) return;
    const __m512i lost = __m512i(shift_right(x.high, 16 - width));
    spill(x, _mm512_test_epi16_mask(lost, lost), top);
    x = {shift_left(x.low, width) | raw, shift_left(x.high, width) | shift_right(x.low, 16 - width)};
  }

  static Words get_raw(Halves& x, Words width, const uint8_t*& top) {
    if (!any(width)) return Words{};
    const Words raw = x.low & ~shift_left(~Words{}, width);
    x = {shift_right(x.low, width) | shift_left(x.high, 16 - width), shift_right(x.high, width)};
    refill(x, top);
    return raw;
  }

  static Halves add(Halves x, Words term) {
    const Words low = x.low + term;
    return {low, low < term ? x.high + 1 : x.high};
  }

  static void take_symbol(Halves& x, Words start, Words frequency, const uint8_t*& top) {
    const Words offset = (x.low & splat<Words>(kSlots - 1)) - start;
    const Halves q{Words(_mm512_shrdi_epi16(__m512i(x.low), __m512i(x.high), kSlotBits)),
                   x.high >> kSlotBits};
    const Words carried = Words(_mm512_mulhi_epu16(__m512i(q.low), __m512i(frequency)));
    x = add({q.low * frequency, q.high * frequency + carried}, offset);
    refill(x, top);
  }

  static void put_symbol(Halves& x, Words start, Words frequency, uint8_t*& top) {
    spill(x, _mm512_cmpge_epu16_mask(__m512i(x.high >> (16 - kSlotBits)), __m512i(frequency)), top);
    // The division needs whole numbers. These come in a shuffled order, which packing them undoes.
    const __m512i low = __m512i(x.low), high = __m512i(x.high), divisor = __m512i(frequency);
    const Vector first = estimate_quotient(Vector(_mm512_unpacklo_epi16(low, high)),
                                           Vector(_mm512_unpacklo_epi16(divisor, __m512i{})));
    const Vector second = estimate_quotient(Vector(_mm512_unpackhi_epi16(low, high)),
                                            Vector(_mm512_unpackhi_epi16(divisor, __m512i{})));
    constexpr Words kOrder = (kCounting & 3) * 2 + (kCounting & 24) + (kCounting & 4) * 8;
    const Halves q{pick(first, second, kOrder), pick(first, second, kOrder + 1)};

    const Words rest = x.low - q.low * frequency;
    const Words slot = start + (rest < frequency ? rest : rest - frequency + splat<Words>(kSlots));
    x = add({q.low << kSlotBits, Words(_mm512_shldi_epi16(__m512i(q.high), __m512i(q.low), kSlotBits))},
            slot);
  }
};

}  // namespace
}  // namespace weightsmith
