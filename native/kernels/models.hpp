// The four models, written once for V: a uint32_t or a vector of them.
#pragma once

#include <type_traits>

#include "../bytes.hpp"
#include "kernels.hpp"

#if defined(__GNUC__) || defined(__clang__)
#define WEIGHTSMITH_PRAGMA(text) _Pragma(#text)
#define WEIGHTSMITH_UNROLL(times) WEIGHTSMITH_PRAGMA(GCC unroll times)
#else
#define WEIGHTSMITH_UNROLL(times)
#endif

namespace weightsmith {
namespace {

// What generic code cannot spell for itself. Each instruction set adds overloads for its vector.
inline int32_t as_signed(uint32_t v) { return int32_t(v); }
inline int16_t as_signed(uint16_t v) { return int16_t(v); }
inline uint32_t as_unsigned(int32_t v) { return uint32_t(v); }
inline uint32_t float_bits(uint32_t v) { return bit_cast<uint32_t>(float(v)); }

#ifdef WEIGHTSMITH_VECTOR_BYTES
using Vector = uint32_t __attribute__((vector_size(WEIGHTSMITH_VECTOR_BYTES)));
using SignedVector = int32_t __attribute__((vector_size(WEIGHTSMITH_VECTOR_BYTES)));
using FloatVector = float __attribute__((vector_size(WEIGHTSMITH_VECTOR_BYTES)));
inline SignedVector as_signed(Vector v) { return SignedVector(v); }
inline Vector as_unsigned(SignedVector v) { return Vector(v); }
inline Vector float_bits(Vector v) { return Vector(__builtin_convertvector(v, FloatVector)); }
using Words = uint16_t __attribute__((vector_size(WEIGHTSMITH_VECTOR_BYTES)));
using SignedWords = int16_t __attribute__((vector_size(WEIGHTSMITH_VECTOR_BYTES)));
inline SignedWords as_signed(Words w) { return SignedWords(w); }
inline Words as_unsigned(SignedWords w) { return Words(w); }
using Bytes = uint8_t __attribute__((vector_size(WEIGHTSMITH_VECTOR_BYTES)));
using SignedBytes = int8_t __attribute__((vector_size(WEIGHTSMITH_VECTOR_BYTES)));
#endif

template <class V>
V splat(uint32_t value) {
  if constexpr (std::is_integral_v<V>) {
    return value;
  } else {
    return V{} + std::decay_t<decltype(V{}[0])>(value);
  }
}

template <class V>
V low_bits(V value, V count) {
  return value & ((splat<V>(1) << count) - 1);
}

template <class V>
V at_least_zero(V value) {
  return as_signed(value) > 0 ? value : V{};
}

template <class V>
V smaller(V a, V b) {
  return a < b ? a : b;
}

// `value` is not zero. Clearing the bit below the top one stops the conversion from rounding up.
template <class V>
V floor_log2(V value) {
  return (float_bits(value & ~(value >> 1)) >> 23) - 127;
}

// What both sides know of a value before it is coded.
template <class V>
struct Given {
  V base, side;

  V level() const { return as_unsigned(as_signed(side) >> kDeadBits); }
  V dead() const { return side & ((1 << kDeadBits) - 1); }
};

// A bin of `Model::bins` or more does not exist, and its value is escaped.
template <class V>
struct Split {
  V bin, raw, width;
};

// Two runs of `half` bins, the second for when `flag` is 1.
template <class V>
V in_halves(V bin, V flag, V half) {
  return bin < half ? bin + (half & (0 - flag)) : half + half;
}

template <class V>
V which_half(V bin, V half) {
  return bin < half ? V{} : splat<V>(1);
}

template <class V>
V within_half(V bin, V half) {
  return bin < half ? bin : bin - half;
}

// The bin is the top of the magnitude, less the level. A float's bits are close to its logarithm, so that
// divides out the scale of its row and column, and one table serves the whole block.
template <class V>
struct Magnitude {
  static constexpr bool kHasZeros = true, kIsDelta = false;

  explicit Magnitude(const Model& m)
      : bins(splat<V>(m.bins)),
        origin(splat<V>(m.origin)),
        shift(splat<V>(m.shift)),
        sign_bits(splat<V>(m.sign_bits)),
        top(splat<V>(m.bits - 1)),
        mask(splat<V>(~0u >> (32 - m.bits + m.sign_bits))) {}

  V context(Given<V>) const { return V{}; }
  V width(V, Given<V> given) const { return shift + sign_bits - given.dead(); }

  Split<V> split(V value, Given<V> given) const {
    const V bin = ((value & mask) >> shift) - given.level() - origin;
    const V raw = low_bits(value, shift) >> given.dead() << sign_bits | (value >> top & sign_bits);
    return {bin, raw, width(bin, given)};
  }

  V join(V bin, V raw, Given<V> given) const {
    return (bin + given.level() + origin) << shift | raw >> sign_bits << given.dead() |
           (raw & sign_bits) << top;
  }

  V bins, origin, shift, sign_bits, top, mask;
};

// As Magnitude, with bins of their own for negative values: for weights whose mean is not zero.
template <class V>
struct Skewed {
  static constexpr bool kHasZeros = true, kIsDelta = false;

  explicit Skewed(const Model& m) : bins(splat<V>(2 * m.bins)), top(splat<V>(m.bits - 1)), size(m) {}

  V context(Given<V>) const { return V{}; }
  V width(V bin, Given<V> given) const { return size.width(bin, given); }

  Split<V> split(V value, Given<V> given) const {
    Split<V> split = size.split(low_bits(value, top), given);
    split.bin = in_halves(split.bin, value >> top, size.bins);
    return split;
  }

  V join(V bin, V raw, Given<V> given) const {
    return size.join(within_half(bin, size.bins), raw, given) | which_half(bin, size.bins) << top;
  }

  V bins, top;
  Magnitude<V> size;
};

// A signed difference in bins that widen as it grows, with its sign and its place in the bin left raw.
template <class V>
struct Difference {
  explicit Difference(const Model& m)
      : precision(splat<V>(m.precision)),
        origin(splat<V>(m.origin)),
        context_shift(splat<V>(m.context_shift)),
        last_context(splat<V>(m.contexts - 1)) {}

  V context(V level) const { return smaller(at_least_zero(level - origin) >> context_shift, last_context); }
  V place_bits(V bin) const { return at_least_zero((bin >> precision) - 1) & 31; }
  V width(V bin) const { return place_bits(bin) + smaller(bin, splat<V>(1)); }

  Split<V> split(V difference) const {
    const V negative = difference >> 31, size = (difference ^ (0 - negative)) + negative;
    const V place = at_least_zero(floor_log2(size | 1) - precision),
            bin = (place << precision) + (size >> place);
    return {bin, low_bits(size, place) << 1 | negative, place + smaller(bin, splat<V>(1))};
  }

  V join(V bin, V raw) const {
    const V place = place_bits(bin), negative = raw & 1;
    return (((bin - (place << precision)) << place | raw >> 1) ^ (0 - negative)) + negative;
  }

  V precision, origin, context_shift, last_context;
};

template <class V>
struct IntegerDelta {
  static constexpr bool kHasZeros = false, kIsDelta = true;

  explicit IntegerDelta(const Model& m)
      : bins(splat<V>(m.bins)), spare(splat<V>(32 - m.bits)), difference(m) {}

  V level(Given<V> given) const { return given.level(); }
  V context(Given<V> given) const { return difference.context(level(given)); }
  V width(V bin, Given<V>) const { return difference.width(bin); }
  V join(V bin, V raw, Given<V> given) const { return given.base + difference.join(bin, raw); }

  // The difference wraps at the values' width, so signed and unsigned types need no telling apart.
  V subtract(V value, V base) const {
    return as_unsigned(as_signed((value - base) << spare) >> as_signed(spare));
  }
  Split<V> split(V value, Given<V> given) const { return difference.split(subtract(value, given.base)); }

  V bins, spare;
  Difference<V> difference;
};

// The difference of two magnitudes counts steps that double with the exponent, so the base's exponent
// lowers the level. A change of sign has bins of its own.
template <class V>
struct FloatDelta {
  static constexpr bool kHasZeros = true, kIsDelta = true;

  explicit FloatDelta(const Model& m)
      : bins(splat<V>(2 * m.bins)),
        half(splat<V>(m.bins)),
        shift(splat<V>(m.shift)),
        top(splat<V>(m.bits - 1)),
        mask(splat<V>(~0u >> (33 - m.bits))),
        difference(m) {}

  V level(Given<V> given) const { return given.level() - ((given.base & mask) >> shift << 2); }
  V context(Given<V> given) const { return difference.context(level(given)); }
  V width(V bin, Given<V>) const { return difference.width(within_half(bin, half)); }

  V subtract(V value, Given<V> given) const {
    return ((value & mask) >> given.dead()) - ((given.base & mask) >> given.dead());
  }

  Split<V> split(V value, Given<V> given) const {
    Split<V> split = difference.split(subtract(value, given));
    split.bin = in_halves(split.bin, (value ^ given.base) >> top, half);
    return split;
  }

  V join(V bin, V raw, Given<V> given) const {
    const V steps = ((given.base & mask) >> given.dead()) + difference.join(within_half(bin, half), raw);
    return steps << given.dead() | ((given.base >> top) ^ which_half(bin, half)) << top;
  }

  V bins, half, shift, top, mask;
  Difference<V> difference;
};

// A value as a symbol, with the symbols that all models share.
template <class V>
struct Token {
  V symbol, raw, width;
};

template <class Rule, class V>
Token<V> tokenize(const Rule& rule, V value, Given<V> given) {
  const Split<V> split = rule.split(value, given);
  Token<V> token{split.bin < rule.bins ? split.bin + splat<V>(kFirstBin) : V{}, split.raw, split.width};
  if constexpr (Rule::kHasZeros) {
    const auto is_zero = low_bits(value, rule.top) == 0;
    token.symbol = is_zero ? (value >> rule.top) + splat<V>(kZero) : token.symbol;
    token.raw = is_zero ? V{} : token.raw;
    token.width = is_zero ? V{} : token.width;
  }
  return token;
}

template <class V>
auto is_binned(V symbol) {
  return as_signed(symbol) >= as_signed(splat<V>(kFirstBin));
}

template <class Rule, class V>
V raw_width(const Rule& rule, V symbol, Given<V> given, uint32_t bits) {
  const V shared = symbol == splat<V>(kEscape) ? splat<V>(bits) : V{};
  return is_binned(symbol) ? rule.width(symbol - splat<V>(kFirstBin), given) : shared;
}

// The inverse of `tokenize`. The zeros have no raw bits, and only kNegativeZero has its second bit set.
template <class Rule, class V>
V rebuild(const Rule& rule, V symbol, V raw, Given<V> given, uint32_t bits) {
  const V shared = raw | symbol >> 1 << splat<V>(bits - 1);
  return is_binned(symbol) ? rule.join(symbol - splat<V>(kFirstBin), raw, given) : shared;
}

}  // namespace
}  // namespace weightsmith
