// What byte_rounds.hpp needs of NEON.
#pragma once

#include <arm_neon.h>

#include "byte_rounds.hpp"
#include "shuffles.hpp"

namespace weightsmith {
namespace {

struct NeonBytes {
  using V = Words;
  using Finder = Search<NeonBytes>;

  static void narrow(uint8_t, uint8_t* data, V value) { vst1_u8(data, vmovn_u16(uint16x8_t(value))); }
  static V sides(const int16_t* sides) { return V(vld1q_s16(sides)); }
  static V bins(const uint8_t* symbols, const int16_t* origins) {
    return V(vmovl_u8(vld1_u8(symbols))) + sides(origins);
  }

  static Bytes repeated(const uint8_t* table) { return load<Bytes>(table); }
  static Bytes pick(Bytes table, Bytes index) {
    return Bytes(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(index)));
  }

  // Half of the lanes each, as words.
  static uint16x8_t firsts(Pair x) { return uint16x8_t(vzip1q_u8(uint8x16_t(x.low), uint8x16_t(x.high))); }
  static uint16x8_t seconds(Pair x) { return uint16x8_t(vzip2q_u8(uint8x16_t(x.low), uint8x16_t(x.high))); }

  static Bytes high_product(Pair a, Pair b) {
    const auto of = [](uint16x8_t x, uint16x8_t y) {
      return uint8x16_t(vuzp2q_u16(uint16x8_t(vmull_u16(vget_low_u16(x), vget_low_u16(y))),
                                   uint16x8_t(vmull_high_u16(x, y))));
    };
    return Bytes(vuzp1q_u8(of(firsts(a), firsts(b)), of(seconds(a), seconds(b))));
  }

  static Bytes low_product(Bytes a, Bytes b) { return a * b; }

  static Pair product_plus(Bytes high, Bytes frequency, Bytes offset) {
    const uint8x16_t a = uint8x16_t(high), b = uint8x16_t(frequency), c = uint8x16_t(offset);
    const uint8x16_t first = uint8x16_t(vmlal_u8(vmovl_u8(vget_low_u8(c)), vget_low_u8(a), vget_low_u8(b)));
    const uint8x16_t second = uint8x16_t(vmlal_high_u8(vmovl_high_u8(c), a, b));
    return {Bytes(vuzp1q_u8(first, second)), Bytes(vuzp2q_u8(first, second))};
  }

  static uint8x16_t weighted(SignedBytes mask) {
    return uint8x16_t(Bytes(mask) & Bytes{1, 2, 4, 8, 16, 32, 64, 128, 1, 2, 4, 8, 16, 32, 64, 128});
  }

  static Pair spilled(Pair x, Bytes frequency, uint8_t*& top) {
    const SignedBytes full = x.high >= frequency;
    const auto push = [&](uint8x8_t bytes, uint8x8_t bits) {
      const uint8_t eight = vaddv_u8(bits);
      vst1_u8(top, vtbl1_u8(bytes, vld1_u8(kShuffles.gather_bytes[eight])));
      top += kShuffles.counts[eight];
    };
    push(vget_low_u8(uint8x16_t(x.low)), vget_low_u8(weighted(full)));
    push(vget_high_u8(uint8x16_t(x.low)), vget_high_u8(weighted(full)));
    return {full ? x.high : x.low, x.high & ~Bytes(full)};
  }

  static Pair refilled(Pair x, const uint8_t*& top) {
    const SignedBytes wanting = x.high == 0;
    // Minus the number of lanes that want a byte, up to each one.
    int8x16_t counts = int8x16_t(wanting);
    counts += vextq_s8(int8x16_t{}, counts, 15);
    counts += vextq_s8(int8x16_t{}, counts, 14);
    counts += vextq_s8(int8x16_t{}, counts, 12);
    counts += vextq_s8(int8x16_t{}, counts, 8);
    top += counts[15];
    const uint8x16_t order = uint8x16_t(~(counts & int8x16_t(wanting)));
    return {Bytes(vqtbx1q_u8(uint8x16_t(x.low), vld1q_u8(top), order)), x.high | (x.low & Bytes(wanting))};
  }

  static uint64_t zeros_among_64(const uint8_t* bytes) {
    const auto at = [&](size_t i) { return weighted(load<Bytes>(bytes, i) == 0); };
    const uint8x16_t sums = vpaddq_u8(vpaddq_u8(at(0), at(1)), vpaddq_u8(at(2), at(3)));
    return vgetq_lane_u64(uint64x2_t(vpaddq_u8(sums, sums)), 0);
  }

  static uint64_t lowest_bit(uint64_t bits) { return bits ? __builtin_ctzll(bits) : 64; }
};

}  // namespace
}  // namespace weightsmith
