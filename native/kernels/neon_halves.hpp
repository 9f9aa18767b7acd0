// Eight numbers of 32 bits under NEON, whole or as halves, and the moves of words to and from the stack.
#pragma once

#include <arm_neon.h>

#include "rounds.hpp"
#include "shuffles.hpp"

namespace weightsmith {
namespace {

constexpr size_t kWords = 8;

// Unlike the operators, these give zero for a count of 16.
inline Words shift_left(Words w, int count) { return Words(vshlq_u16(uint16x8_t(w), vdupq_n_s16(count))); }
inline Words shift_right(Words w, int count) { return shift_left(w, -count); }

inline Words widened(const uint8_t* bytes) { return Words(vmovl_u8(vld1_u8(bytes))); }
inline void store_narrowed(uint8_t* bytes, Words w) { vst1_u8(bytes, vmovn_u16(uint16x8_t(w))); }

inline bool any_of(SignedWords mask) { return vmaxvq_u32(uint32x4_t(mask)) != 0; }

inline Words choose(SignedWords mask, Words yes, Words no) {
  return Words(vbslq_u16(uint16x8_t(mask), uint16x8_t(yes), uint16x8_t(no)));
}

struct Wholes {
  Vector first, second;

  static Wholes at(const void* data) { return load<Wholes>(static_cast<const uint8_t*>(data)); }
  void write(void* data) const { store(static_cast<uint8_t*>(data), 0, *this); }
};

struct Halves {
  Words low, high;

  static Halves of(Wholes wholes) {
    const uint16x8_t first = uint16x8_t(wholes.first), second = uint16x8_t(wholes.second);
    return {Words(vuzp1q_u16(first, second)), Words(vuzp2q_u16(first, second))};
  }

  Wholes wholes() const {
    return {Vector(vzip1q_u16(uint16x8_t(low), uint16x8_t(high))),
            Vector(vzip2q_u16(uint16x8_t(low), uint16x8_t(high)))};
  }
};

inline Halves plus(Halves x, Words term) {
  const Words sum = x.low + term;
  return {sum, x.high + 1 + as_unsigned(sum >= term)};
}

inline Halves product_plus(Words a, Words b, Words term) {
  const uint16x8_t x = uint16x8_t(a), y = uint16x8_t(b), z = uint16x8_t(term);
  return Halves::of({Vector(vaddw_u16(vmull_u16(vget_low_u16(x), vget_low_u16(y)), vget_low_u16(z))),
                     Vector(vaddw_high_u16(vmull_high_u16(x, y), z))});
}

// The 16 bits of each number from `kLowest` up.
template <int kLowest>
Words middle(Halves x) {
  return Words(vsliq_n_u16(uint16x8_t(x.low >> kLowest), uint16x8_t(x.high), 16 - kLowest));
}

// There is no gather.
inline Wholes look_up(Lookup lookup, const Words& indices) {
  const auto at = [&](size_t i) { return lookup[indices[i]]; };
  return {Vector{at(0), at(1), at(2), at(3)}, Vector{at(4), at(5), at(6), at(7)}};
}

// A bit for each lane that is chosen, and above those, the bytes that their words take.
inline uint32_t bits_of(SignedWords mask) {
  constexpr Words kBits = {0x201, 0x202, 0x204, 0x208, 0x210, 0x220, 0x240, 0x280};
  return vaddvq_u16(uint16x8_t(as_unsigned(mask) & kBits));
}

inline Words shuffled(uint8x16_t bytes, const uint8_t* order) {
  return Words(vqtbl1q_u8(bytes, vld1q_u8(order)));
}

// Pushes the low halves of the lanes that are full.
inline void spill(Halves& x, SignedWords full, uint8_t*& top) {
  const uint32_t bits = bits_of(full);
  store(top, 0, shuffled(uint8x16_t(x.low), kShuffles.gather[uint8_t(bits)]));
  top += bits >> 8;
  x = {choose(full, x.high, x.low), x.high & ~as_unsigned(full)};
}

// With a word popped into each lane that has no high half, which `bits` marks.
inline Halves refilled(Halves x, uint32_t bits, const uint8_t*& top) {
  top -= bits >> 8;
  const SignedWords wanting = x.high == 0;
  return {choose(wanting, shuffled(vld1q_u8(top), kShuffles.spread[uint8_t(bits)]), x.low),
          choose(wanting, x.low, x.high)};
}

}  // namespace
}  // namespace weightsmith
