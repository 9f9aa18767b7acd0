// Interleaved rANS over any instruction set.
//
// Value i belongs to lane i % lanes. A round codes one value in each lane, in three phases: the symbols, the
// low 16 raw bits, and the other raw bits. Raw bits pass through the states too, which costs nothing in size
// and lets every value have a width of its own.
#pragma once

#include "models.hpp"

namespace weightsmith {
namespace {

template <class V>
V frequency_in(V slot_entry) {
  return (slot_entry >> 20) + 1;
}

template <class Isa, class Rule>
class Rounds {
  using V = typename Isa::V;
  static constexpr size_t kWidth = Isa::kWidth, kMost = kMaxLanes / kWidth;

 public:
  static uint8_t* encode(const Model& model, Lookup lookup, Tile<const uint8_t> tile, Lanes lanes,
                         uint8_t* top) {
    const Model m = model;  // a copy, which stores through byte pointers cannot alias
    const Rule rule(m);
    const size_t vectors = lanes.count / kWidth;
    V x[kMost], entries[kMost], raws[kMost], widths[kMost];
    std::memcpy(x, lanes.states, vectors * sizeof(V));

    for (size_t start = tile.count; start > 0;) {
      start -= vectors * kWidth;
      V all_widths{};
      for (size_t v = 0; v < vectors; ++v) {
        const V value = load_values(tile.values, m.bits, start + v * kWidth);
        const Given<V> given = given_at(m, tile, start + v * kWidth);
        const Token<V> token = tokenize(rule, value, given);
        // A symbol that the table lacks has the escape's entry, the only one that starts at 0.
        entries[v] = Isa::gather(lookup, rule.context(given) * kMaxSymbols + token.symbol);
        const auto escaped = entries[v] >> 16 == 0;
        raws[v] = escaped ? value : token.raw;
        widths[v] = escaped ? splat<V>(m.bits) : token.width;
        all_widths |= widths[v] + 15;
      }
      if (Isa::any(all_widths >> 5)) {
        for (size_t v = 0; v < vectors; ++v) {
          const V low_width = smaller(widths[v], splat<V>(16));
          put_raw(x[v], raws[v] >> 16, widths[v] - low_width, top);
          raws[v] &= 0xffff;
          widths[v] = low_width;
        }
      }
      if (Isa::any(all_widths >> 4)) {
        for (size_t v = 0; v < vectors; ++v) put_raw(x[v], raws[v], widths[v], top);
      }
      for (size_t v = 0; v < vectors; ++v) put_symbol(x[v], entries[v], top);
    }
    std::memcpy(lanes.states, x, vectors * sizeof(V));
    return top;
  }

  static const uint8_t* decode(const Model& model, Lookup lookup, Tile<uint8_t> tile, Lanes lanes,
                               const uint8_t* top) {
    const Model m = model;
    const Rule rule(m);
    const size_t vectors = lanes.count / kWidth;
    V x[kMost], symbols[kMost], raws[kMost], widths[kMost];
    std::memcpy(x, lanes.states, vectors * sizeof(V));

    for (size_t start = 0; start < tile.count; start += vectors * kWidth) {
      V all_widths{};
      for (size_t v = 0; v < vectors; ++v) {
        const Given<V> given = given_at(m, tile, start + v * kWidth);
        const V entry = Isa::gather(lookup, rule.context(given) * kSlots + (x[v] & (kSlots - 1)));
        x[v] = frequency_in(entry) * (x[v] >> kSlotBits) + (entry & (kSlots - 1));
        symbols[v] = entry >> kSlotBits & 0xff;
        widths[v] = raw_width(rule, symbols[v], given, m.bits);
        all_widths |= widths[v] + 15;
      }
      // The words are a stack, so each phase takes them from the last lane down.
      for (size_t v = vectors; v-- > 0;) Isa::refill(x[v], top);
      const bool has_raws = Isa::any(all_widths >> 4);
      for (size_t v = vectors; v-- > 0;) {
        raws[v] = has_raws ? get_raw(x[v], smaller(widths[v], splat<V>(16)), top) : V{};
      }
      if (Isa::any(all_widths >> 5)) {
        for (size_t v = vectors; v-- > 0;) raws[v] |= get_raw(x[v], at_least_zero(widths[v] - 16), top) << 16;
      }
      with_word(m.bits / 8, [&](auto word) {
        for (size_t v = 0, index = start; v < vectors; ++v, index += kWidth) {
          const V value = rebuild(rule, symbols[v], raws[v], given_at(m, tile, index), 8 * sizeof word);
          Isa::narrow(word, tile.values + index * sizeof word, value);
        }
      });
    }
    std::memcpy(lanes.states, x, vectors * sizeof(V));
    return top;
  }

 private:
  static V load_values(const uint8_t* values, uint32_t bits, size_t index) {
    return with_word(bits / 8, [&](auto word) { return Isa::widen(word, values + index * sizeof word); });
  }

  template <class Byte>
  static Given<V> given_at(const Model& m, Tile<Byte> tile, size_t index) {
    const bool uses_base = Rule::kIsDelta && m.uses_base;
    return {uses_base ? load_values(tile.base, m.bits, index) : splat<V>(m.centre),
            Isa::sides(tile.sides + index)};
  }

  static void put_raw(V& x, V raw, V width, uint8_t*& top) {
    Isa::spill(x, x >> 16, splat<V>(1 << 16) >> width, top);
    x = x << width | raw;
  }

  static V get_raw(V& x, V width, const uint8_t*& top) {
    const V raw = low_bits(x, width);
    x >>= width;
    Isa::refill(x, top);
    return raw;
  }

  static void put_symbol(V& x, V entry, uint8_t*& top) {
    const V frequency = entry & 0xffff;
    Isa::spill(x, x >> (32 - kSlotBits), frequency, top);
    x += Isa::divide(x, frequency) * (kSlots - frequency) + (entry >> 16);
  }
};

#ifdef WEIGHTSMITH_VECTOR_BYTES
// No processor divides integer vectors. The quotient is under 2^20 and the three roundings lose under 2^-22
// of it, so with a reciprocal that much too small, the estimate is right or one short.
inline Vector estimate_quotient(Vector x, Vector divisor) {
  const FloatVector reciprocal = (1.0f - 0x1p-22f) / __builtin_convertvector(as_signed(divisor), FloatVector);
  const FloatVector estimate = __builtin_convertvector(x, FloatVector) * reciprocal;
  return as_unsigned(__builtin_convertvector(estimate, SignedVector));
}

inline Vector divide_by_reciprocal(Vector x, Vector divisor) {
  const Vector quotient = estimate_quotient(x, divisor);
  return as_signed(x - quotient * divisor) < as_signed(divisor) ? quotient : quotient + 1;
}
#endif

// Calls `run` with the Rounds type that suits the model.
template <class Isa, class Run>
auto with_rounds(const Model& model, Run run) {
  using V = typename Isa::V;
  if (model.kind == ModelKind::kMagnitude) return run(Rounds<Isa, Magnitude<V>>{});
  if (model.kind == ModelKind::kSkewed) return run(Rounds<Isa, Skewed<V>>{});
  if (model.kind == ModelKind::kFloatDelta) return run(Rounds<Isa, FloatDelta<V>>{});
  return run(Rounds<Isa, IntegerDelta<V>>{});
}

template <class Isa>
uint8_t* encode(const Model& model, Lookup lookup, Tile<const uint8_t> tile, Lanes lanes, uint8_t* top) {
  return with_rounds<Isa>(model, [&](auto rounds) { return rounds.encode(model, lookup, tile, lanes, top); });
}

template <class Isa>
const uint8_t* decode(const Model& model, Lookup lookup, Tile<uint8_t> tile, Lanes lanes,
                      const uint8_t* top) {
  return with_rounds<Isa>(model, [&](auto rounds) { return rounds.decode(model, lookup, tile, lanes, top); });
}

}  // namespace
}  // namespace weightsmith
